//! Builds a JSON value from a YAML parser's events, with the line of each part, and within limits.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use granit_parser::{Event, Parser, ScalarStyle, StrInput};
use serde_json::{Map, Value};

use super::{Lines, lines::Path, scalar};

/// Values are built and dropped by recursion. No manifest nests half as deep, not even a CRD's schema.
const MAX_DEPTH: usize = 100;
/// Anchors and aliases may copy roughly this many bytes in the whole input, which is ten times the largest object.
const MAX_COPIED: usize = 32 << 20;
/// They may also copy this many for each byte of text, so that a large input with ordinary anchors passes.
const COPIED_PER_BYTE: usize = 8;
/// Each value counts as this many bytes beside its text.
const NODE_SIZE: usize = 32;
/// A mapping takes about this much more for its hash table, however few members it has.
const MAPPING_SIZE: usize = 128;
/// `inject` prints values again, with this many spaces on each line for each level of nesting.
const INDENT: usize = 2;

pub struct Problem {
    pub line: usize,
    pub cause: String,
}

/// How many bytes anchors and aliases may still copy. All files of one command share it.
#[derive(Clone)]
pub struct CopyBudget(Arc<AtomicUsize>);

impl Default for CopyBudget {
    fn default() -> Self {
        Self(Arc::new(MAX_COPIED.into()))
    }
}

/// One document.
pub struct Parsed {
    pub value: Value,
    pub lines: Lines,
}

/// The documents in `text`, which begins after `lines_before` lines of its file.
pub fn parse(text: &str, lines_before: usize, CopyBudget(budget): &CopyBudget) -> Result<Vec<Parsed>, Problem> {
    budget.fetch_add(COPIED_PER_BYTE * text.len(), Relaxed);
    let mut options = granit_parser::Options::default();
    // kubectl is as lenient about the indentation of closing brackets and quotes.
    options.strict_indentation = false;
    options.emit_comments = false;
    let mut builder = Builder {
        events: Parser::new_from_str_with_options(text, options),
        lines_before,
        line: lines_before + 1,
        anchors: HashMap::new(),
        lines: Vec::new(),
        size: Size::default(),
        budget,
        deepest: 0,
    };
    let mut documents = Vec::new();
    loop {
        match builder.next()? {
            Event::StreamEnd => return Ok(documents),
            event if event.is_node() => {
                builder.lines.push((Path::default(), builder.line));
                let value = builder.node(event, Path::default(), 0)?;
                documents.push(Parsed { value, lines: Lines::new(std::mem::take(&mut builder.lines)) });
            }
            _ => {}
        }
    }
}

/// What some values cost, in memory and when they are printed.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    lines: usize,
}

impl Size {
    fn add(&mut self, bytes: usize, lines: usize, depth: usize) {
        self.bytes += bytes + lines * depth * INDENT;
        self.lines += lines;
    }

    fn since(self, earlier: Self) -> Self {
        Self { bytes: self.bytes - earlier.bytes, lines: self.lines - earlier.lines }
    }
}

struct Anchor {
    value: Value,
    size: Size,
    /// How many levels the value has below its own.
    height: usize,
}

struct Builder<'a> {
    events: Parser<'a, StrInput<'a>>,
    lines_before: usize,
    /// The line of the last event.
    line: usize,
    anchors: HashMap<usize, Anchor>,
    lines: Vec<(Path, usize)>,
    /// The size of all that has been built so far.
    size: Size,
    /// The size of what anchors and aliases may still copy.
    budget: &'a AtomicUsize,
    /// The greatest depth within the value that is being built.
    deepest: usize,
}

impl<'a> Builder<'a> {
    fn problem(&self, cause: impl Into<String>) -> Problem {
        Problem { line: self.line, cause: cause.into() }
    }

    fn next(&mut self) -> Result<Event<'a>, Problem> {
        let Some(next) = self.events.next() else { return Err(self.problem("the document ends too soon")) };
        let (event, span) = next.map_err(|error| Problem {
            line: self.lines_before + error.marker().line(),
            cause: error.info().to_string(),
        })?;
        self.line = self.lines_before + span.start.line();
        Ok(event)
    }

    fn reach(&mut self, depth: usize) -> Result<(), Problem> {
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH {
            Err(self.problem(format!("nested more than {MAX_DEPTH} levels deep, which is the limit")))
        } else {
            Ok(())
        }
    }

    fn copy(&mut self, size: usize) -> Result<(), Problem> {
        if self.budget.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(size)).is_err() {
            return Err(self.problem(format!(
                "the aliases of the whole input expand to more than {} MiB plus {COPIED_PER_BYTE} times its size, \
                 which is the limit; write the values out",
                MAX_COPIED >> 20
            )));
        }
        Ok(())
    }

    fn node(&mut self, event: Event<'a>, path: Path, depth: usize) -> Result<Value, Problem> {
        let anchor = event.anchor_id();
        let size_before = self.size;
        let deepest_before = std::mem::take(&mut self.deepest);
        self.reach(depth)?;
        self.size.add(NODE_SIZE, 1, depth);
        let value = match event {
            Event::Scalar(text, style, _, tag) => {
                self.size.add(text.len(), text.matches('\n').count(), depth);
                match tag.as_ref().and_then(|tag| tag.core_suffix()) {
                    Some("bool" | "int" | "float" | "null") => scalar::resolve(&text),
                    None if style == ScalarStyle::Plain && tag.is_none() => scalar::resolve(&text),
                    _ => text.into_owned().into(),
                }
            }
            Event::Alias(id) => self.alias(id, depth)?,
            Event::SequenceStart(..) => self.sequence(path, depth)?,
            Event::MappingStart(..) => self.mapping(path, depth)?,
            _ => return Err(self.problem("expected a value")),
        };
        if let Some(id) = anchor {
            let size = self.size.since(size_before);
            let height = self.deepest - depth;
            self.copy(size.bytes)?;
            self.anchors.insert(id, Anchor { value: value.clone(), size, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(value)
    }

    fn alias(&mut self, id: usize, depth: usize) -> Result<Value, Problem> {
        // An anchor is known only once its value is complete.
        let Some(&Anchor { size, height, .. }) = self.anchors.get(&id) else {
            return Err(self.problem("an alias refers to itself"));
        };
        let size_before = self.size;
        self.size.add(size.bytes, size.lines, depth);
        self.copy(self.size.since(size_before).bytes)?;
        self.reach(depth + height)?;
        Ok(self.anchors[&id].value.clone())
    }

    fn sequence(&mut self, path: Path, depth: usize) -> Result<Value, Problem> {
        let mut items = Vec::new();
        loop {
            let event = self.next()?;
            if event == Event::SequenceEnd {
                return Ok(items.into());
            }
            let path = path.child(&items.len().to_string());
            self.lines.push((path, self.line));
            items.push(self.node(event, path, depth + 1)?);
        }
    }

    /// As in kubectl, what comes later wins, even a merge over an earlier key.
    fn mapping(&mut self, path: Path, depth: usize) -> Result<Value, Problem> {
        let mut members = Map::new();
        self.size.bytes += MAPPING_SIZE;
        loop {
            let event = self.next()?;
            if event == Event::MappingEnd {
                return Ok(members.into());
            }
            let line = self.line;
            let is_merge = event.scalar() == Some(("<<", ScalarStyle::Plain));
            let key = match self.node(event, path, depth + 1)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => return Err(Problem { line, cause: "a key must be text".into() }),
            };
            let event = self.next()?;
            if is_merge {
                merge(&mut members, self.node(event, path, depth + 1)?, line)?;
            } else {
                let path = path.child(&key);
                self.lines.push((path, line));
                members.insert(key, self.node(event, path, depth + 1)?);
            }
        }
    }
}

/// Takes in the value of a `<<` key. Of several mappings in it, the first wins.
fn merge(members: &mut Map<String, Value>, value: Value, line: usize) -> Result<(), Problem> {
    let merged = match value {
        Value::Array(several) => several,
        one => vec![one],
    };
    for source in merged.into_iter().rev() {
        let Value::Object(source) = source else {
            return Err(Problem { line, cause: "<< merges only mappings".into() });
        };
        members.extend(source);
    }
    Ok(())
}
