//! Reads JSON, and skips one member without building it.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor, value::SeqAccessDeserializer},
};
use serde_json::{Map, Value};

/// The keys that lead to that member.
pub(crate) struct Without(pub &'static [&'static str]);

impl<'de> DeserializeSeed<'de> for Without {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! as_they_are {
    ($($visit:ident($kind:ty)),+) => {$(
        fn $visit<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for Without {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    as_they_are!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Value, A::Error> {
        Value::deserialize(SeqAccessDeserializer::new(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = members.next_key::<String>()? {
            match self.0 {
                [last] if *last == key => drop(members.next_value::<IgnoredAny>()?),
                [first, rest @ ..] if *first == key => drop(kept.insert(key, members.next_value_seed(Self(rest))?)),
                _ => drop(kept.insert(key, members.next_value()?)),
            }
        }
        Ok(kept.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_member_at_that_path_is_lost() {
        let read = |value: &Value| Without(&["a", "b"]).deserialize(value).unwrap();
        assert_eq!(read(&json!({"a": {"b": [1], "c": {"b": 2}}, "b": 3})), json!({"a": {"c": {"b": 2}}, "b": 3}));
        for other in [json!(null), json!(true), json!(-1), json!(1), json!(0.5), json!("b"), json!([{"b": 1}])] {
            assert_eq!(read(&json!({"a": other})), json!({"a": other}));
        }
    }
}
