//! What the replica's status routes say of the discovery stream.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

#[derive(Default)]
pub struct Status {
    has_listed: AtomicBool,
    pods_served: Mutex<Arc<BTreeSet<String>>>,
}

impl Status {
    /// Whether all that the stream needs of Kubernetes has been listed.
    pub fn has_listed(&self) -> bool {
        self.has_listed.load(Relaxed)
    }

    /// The UIDs of the pods whose sidecars have their stream from this replica.
    pub fn pods_served(&self) -> Arc<BTreeSet<String>> {
        self.pods_served.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn note_listed(&self) {
        self.has_listed.store(true, Relaxed);
    }

    pub(crate) fn set_pods_served(&self, uids: BTreeSet<String>) {
        *self.pods_served.lock().unwrap_or_else(PoisonError::into_inner) = uids.into();
    }
}
