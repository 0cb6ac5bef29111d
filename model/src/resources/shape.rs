//! The types of a spec's fields, and the one normal form into which both a spec and Consul's entry are read.
//!
//! The normal form has the resource's own field names, which Consul takes too, and no field that is unset. An old server
//! refuses a key that it does not know, even an empty one.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};

use super::fault::{Fault, Path};
use crate::text::quoting::quoted;

pub type Fields = &'static [(&'static str, Shape)];

#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    /// Text that must be one of these.
    OneOf(&'static [&'static str]),
    /// Consul stores it in lower case.
    Protocol,
    /// Consul stores it in upper case.
    Method,
    Flag,
    Integer,
    /// An integer for which 0 is not the same as unset.
    Limit,
    /// Consul rounds it to 0.01.
    Weight,
    Duration,
    /// Older releases of consul-k8s have these durations as numbers.
    DurationOrNanoseconds,
    /// Base64 in a spec and in Consul's answers. Consul would store a text that it is sent as it stands, so the normal
    /// form is a list of numbers.
    Bytes,
    /// An object that Consul passes on to proxies, with keys that are its author's.
    FreeForm,
    /// A namespace or a partition of Consul Enterprise.
    Enterprise,
    /// A field of the resource that is no part of its entry.
    NotInEntry(&'static Shape),
    List(&'static Shape),
    /// An object whose keys are data.
    Map(&'static Shape),
    Object(Fields),
    /// A field that has this value, as JSON, where it is not set.
    WithDefault(&'static Shape, &'static str),
}

pub const PROTOCOLS: &[&str] = &["tcp", "http", "http2", "grpc"];

/// What Consul adds to an entry, or to a source of its intentions.
const CONSULS_OWN: [&str; 14] = [
    "Kind",
    "Name",
    "Meta",
    "Namespace",
    "Partition",
    "Hash",
    "CreateIndex",
    "ModifyIndex",
    "Precedence",
    "Type",
    "LegacyID",
    "LegacyMeta",
    "LegacyCreateTime",
    "LegacyUpdateTime",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    /// A spec, whose keys must be exact.
    User,
    /// An entry, whose keys have capitals of their own.
    Consul,
}

pub struct Normalized {
    pub value: Value,
    pub faults: Vec<Fault>,
}

pub fn normalize(fields: Fields, written: &Value, author: Author) -> Normalized {
    let mut reader = Reader { author, faults: Vec::new() };
    let value = reader.read(Shape::Object(fields), written, &Path::spec());
    Normalized { value: if value.is_null() { Map::new().into() } else { value }, faults: reader.faults }
}

struct Reader {
    author: Author,
    faults: Vec<Fault>,
}

impl Reader {
    /// Gives null for what is absent, and for what cannot be read.
    fn read(&mut self, shape: Shape, written: &Value, path: &Path) -> Value {
        match (shape, written) {
            (_, Value::Null) => Value::Null,
            (Shape::Text, Value::String(_)) | (Shape::Flag, Value::Bool(_)) | (Shape::FreeForm, Value::Object(_)) => {
                written.clone()
            }
            (Shape::OneOf(allowed), Value::String(text)) => self.one_of(allowed, text, path),
            (Shape::Protocol, Value::String(text)) => self.one_of(PROTOCOLS, &text.to_lowercase(), path),
            (Shape::Method, Value::String(text)) => text.to_uppercase().into(),
            (Shape::Integer | Shape::Limit, Value::Number(number)) if !number.is_f64() => {
                if !number.is_u64() {
                    self.faults.push(path.fault(format!("is {number}, which is below 0"), "write 0 or more"));
                }
                written.clone()
            }
            (Shape::Weight, Value::Number(number)) => ((number.as_f64().unwrap_or(0.0) * 100.0).round() / 100.0).into(),
            (Shape::Duration, Value::Number(_)) if self.author == Author::Consul => written.clone(),
            (Shape::DurationOrNanoseconds, Value::Number(nanoseconds)) if nanoseconds.is_i64() => written.clone(),
            (Shape::Duration | Shape::DurationOrNanoseconds, Value::String(text)) => self.duration(text, path),
            (Shape::Bytes, Value::String(text)) => match BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")) {
                Ok(bytes) => bytes.into(),
                Err(_) => {
                    self.faults.push(path.fault("is not Base64", "encode it, or use inlineString"));
                    Value::Null
                }
            },
            (Shape::Enterprise, Value::String(text)) => {
                if !matches!(text.as_str(), "" | "default") {
                    let problem = format!("is {}, but only Consul Enterprise has such names", quoted(text));
                    self.faults.push(path.fault(problem, "remove this field; Moorline serves the Community Edition"));
                }
                Value::Null
            }
            (Shape::NotInEntry(inner), _) => {
                self.read(*inner, written, path);
                Value::Null
            }
            (Shape::WithDefault(inner, _), _) => self.read(*inner, written, path),
            (Shape::List(item), Value::Array(items)) => self.list(*item, items, path),
            (Shape::Map(member), Value::Object(members)) => self.map(*member, members, path),
            (Shape::Object(fields), Value::Object(members)) => self.object(fields, members, path),
            _ => {
                let expected = shape.describe();
                self.faults.push(path.fault(format!("is not {expected}"), format!("write {expected}")));
                Value::Null
            }
        }
    }

    fn one_of(&mut self, allowed: &[&str], text: &str, path: &Path) -> Value {
        if !text.is_empty() && !allowed.contains(&text) {
            self.faults
                .push(path.fault(format!("is {}", quoted(text)), format!("write one of {}", allowed.join(", "))));
        }
        text.into()
    }

    fn duration(&mut self, text: &str, path: &Path) -> Value {
        if let Some(nanoseconds) = nanoseconds_in(text) {
            return nanoseconds.into();
        }
        let problem = format!("is {}, which is no duration", quoted(text));
        self.faults.push(path.fault(problem, "write a number with its unit, such as 500ms or 1m30s"));
        Value::Null
    }

    fn list(&mut self, item: Shape, items: &[Value], path: &Path) -> Value {
        let mut list = Vec::new();
        for (index, written) in items.iter().enumerate() {
            if written.is_null() {
                self.faults.push(path.item(index).fault("is empty", "remove this item"));
            }
            list.push(self.read(item, written, &path.item(index)));
        }
        list.into()
    }

    fn map(&mut self, member: Shape, members: &Map<String, Value>, path: &Path) -> Value {
        let mut map = Map::new();
        for (key, written) in members {
            map.insert(key.clone(), self.read(member, written, &path.field(key)));
        }
        map.into()
    }

    fn object(&mut self, fields: Fields, members: &Map<String, Value>, path: &Path) -> Value {
        let mut object = Map::new();
        for (key, written) in members {
            let is_this_key = |name: &str| match self.author {
                Author::User => name == key,
                Author::Consul => name.eq_ignore_ascii_case(key),
            };
            let Some(&(name, shape)) = fields.iter().find(|(name, _)| is_this_key(name)) else {
                let is_harmless =
                    self.author == Author::Consul && (CONSULS_OWN.contains(&key.as_str()) || is_zero(written));
                if !is_harmless {
                    self.faults.push(unknown_field(key, fields.iter().map(|(name, _)| *name), path));
                }
                continue;
            };
            let value = self.read(shape, written, &path.field(name));
            if shape.is_set(&value) {
                object.insert(name.into(), value);
            }
        }
        for (name, shape) in fields {
            if let Shape::WithDefault(_, default) = shape
                && !object.contains_key(*name)
            {
                object.insert((*name).into(), serde_json::from_str(default).unwrap_or_default());
            }
        }
        object.into()
    }
}

/// Reads Go's grammar, such as `1.5m30s`. A more lenient one would let in what consul-k8s could not take back.
fn nanoseconds_in(duration: &str) -> Option<i64> {
    let is_of_a_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = duration.strip_prefix(['-', '+']).unwrap_or(duration);
    if rest == "0" {
        return Some(0);
    }
    let mut total: i64 = 0;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c| !is_of_a_number(c))?);
        let (unit, after) = after.split_at(after.find(is_of_a_number).unwrap_or(after.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        let nanoseconds =
            Some((number.parse::<f64>().ok()? * scale).round()).filter(|count| *count < i64::MAX as f64)?;
        total = total.checked_add(nanoseconds as i64)?;
        rest = after;
    }
    Some(if duration.starts_with('-') { -total } else { total })
}

/// The fault of a `key` that the object at `parent` does not have.
pub fn unknown_field<'a>(key: &str, known: impl Iterator<Item = &'a str> + Clone, parent: &Path) -> Fault {
    const MAX_EDITS: usize = 2;
    const LONGEST_NAME: usize = 64;
    let edits = |name: &&str| strsim::damerau_levenshtein(&name.to_lowercase(), &key.to_lowercase());
    let nearest = if key.len() <= LONGEST_NAME { known.clone().min_by_key(edits) } else { None };
    let fix = match nearest {
        Some(name) if edits(&name) <= MAX_EDITS => format!("write {name}"),
        _ => {
            format!("remove it, or check its indentation; the fields here are {}", known.collect::<Vec<_>>().join(", "))
        }
    };
    parent.field(key).fault("is not a known field", fix)
}

/// Whether this is what Go writes for a field that nobody has set.
fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty() || text == "0s",
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_zero),
    }
}

impl Shape {
    /// `value` is in the normal form.
    fn is_set(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Limit, Value::Number(_)) => true,
            (_, Value::String(text)) => !text.is_empty(),
            (_, Value::Object(members)) => !members.is_empty(),
            _ => !is_zero(value),
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Text | Self::OneOf(_) | Self::Protocol | Self::Method | Self::Bytes | Self::Enterprise => {
                "text in quotes"
            }
            Self::Flag => "true or false",
            Self::Integer | Self::Limit => "a whole number",
            Self::Weight => "a number",
            Self::Duration | Self::DurationOrNanoseconds => "a duration such as 15s",
            Self::List(_) => "a list",
            Self::FreeForm | Self::Map(_) | Self::Object(_) => "a map",
            Self::NotInEntry(inner) | Self::WithDefault(inner, _) => inner.describe(),
        }
    }
}
