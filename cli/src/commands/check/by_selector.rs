//! Finds the objects whose label selectors may match some labels, without trying them all.

use std::collections::HashMap;

use moorline_model::kubernetes::{Labels, selector::Selector};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Filing<'a> {
    namespace: &'a str,
    /// One key and value of `matchLabels`, if the selector has any.
    label: Option<(&'a String, &'a String)>,
}

pub struct BySelector<'a, T>(HashMap<Filing<'a>, Vec<&'a T>>);

impl<T> Default for BySelector<'_, T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<'a, T> BySelector<'a, T> {
    /// The object is filed under the least crowded of its selector's labels.
    pub fn insert(&mut self, namespace: &'a str, selector: &'a Selector, object: &'a T) {
        let crowd = |label: &(&String, &String)| self.filed_under(namespace, Some(*label)).len();
        let label = selector.match_labels.iter().min_by_key(crowd);
        self.0.entry(Filing { namespace, label }).or_default().push(object);
    }

    /// The caller must still test each one's whole selector.
    pub fn candidates(&self, namespace: &str, labels: &Labels) -> Vec<&'a T> {
        let mut found = self.filed_under(namespace, None).to_vec();
        for label in labels {
            found.extend(self.filed_under(namespace, Some(label)));
        }
        found
    }

    fn filed_under<'b>(&'b self, namespace: &'b str, label: Option<(&'b String, &'b String)>) -> &'b [&'a T] {
        self.0.get(&Filing { namespace, label }).map_or(&[], Vec::as_slice)
    }
}
