//! One item of a list from Consul. Consul stores values that we cannot use, such as port 70000, and one such item must
//! not hide the others.

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

use moorline_model::text::quoting::truncate;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

/// Past this many, further unreadable items are skipped without a line in the log.
const MAX_REPORTED: usize = 256;

#[derive(Clone, Debug)]
pub enum Item<T> {
    Readable(T),
    /// The item's JSON, for a reader that must not take it for absent.
    Unreadable(Value),
}

impl<T> Item<T> {
    pub fn readable(self) -> Option<T> {
        match self {
            Self::Readable(item) => Some(item),
            Self::Unreadable(_) => None,
        }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Item<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        if let Ok(item) = serde_json::from_str(raw.get()) {
            return Ok(Self::Readable(item));
        }
        let json: Value = serde_json::from_str(raw.get()).unwrap_or_default();
        report::<T>(&json);
        Ok(Self::Unreadable(json))
    }
}

/// This is room for any id that is made of a pod's name and its service's, and bounds what a stranger's entry can log.
const MAX_LOGGED_ID: usize = 256;

/// Logs an unreadable item once, though every answer of a watch has it again.
fn report<T: DeserializeOwned>(json: &Value) {
    static REPORTED: Mutex<BTreeSet<(String, String)>> = Mutex::new(BTreeSet::new());

    let places = ["/Service/ID", "/ServiceID", "/ID", "/AccessorID", "/SourceName", "/Node"];
    let id = places.iter().find_map(|place| json.pointer(place)?.as_str()).unwrap_or_default();
    let id = truncate(id, MAX_LOGGED_ID);
    // Only the field's name is shown, because serde's own text quotes the value, which may be a secret.
    let field = match serde_path_to_error::deserialize::<_, T>(json) {
        Ok(_) => String::new(),
        Err(error) => error.path().to_string(),
    };

    let mut reported = REPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    if reported.len() < MAX_REPORTED && reported.insert((id.into(), field.clone())) {
        tracing::warn!(id, field, "skipping an entry in Consul with a value that cannot be used; correct or remove it");
    }
}

/// Reads a field that holds a list or null, and skips the items that cannot be read.
pub(crate) fn readable_items<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned,
{
    let items = Option::<Vec<Item<T>>>::deserialize(deserializer)?;
    Ok(items.into_iter().flatten().filter_map(Item::readable).collect())
}
