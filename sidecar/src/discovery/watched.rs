//! A value that is not known at first, and then keeps changing.

use std::{any::Any, marker::PhantomData, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// How long a connection waits for what the proxy does not know yet.
pub const LOOKUP: Duration = Duration::from_secs(2);

/// The answer to any key. The key decides its type, in [`super::values`].
pub(super) type Value = Arc<dyn Any + Send + Sync>;

pub struct Watched<T> {
    value: watch::Receiver<Option<Value>>,
    kind: PhantomData<fn() -> T>,
}

impl<T> Clone for Watched<T> {
    fn clone(&self) -> Self {
        Self::new(self.value.clone())
    }
}

impl<T> Watched<T> {
    pub(super) fn new(value: watch::Receiver<Option<Value>>) -> Self {
        Self { value, kind: PhantomData }
    }

    /// Returns after the next change. A value that the sidecar has forgotten never changes again.
    pub async fn changed(&mut self) {
        if self.value.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl<T: Any + Send + Sync> Watched<T> {
    pub fn now(&self) -> Option<Arc<T>> {
        self.value.borrow().clone()?.downcast().ok()
    }

    /// The value, however long it takes.
    pub async fn first(&mut self) -> Arc<T> {
        loop {
            if let Some(value) = self.now() {
                return value;
            }
            self.changed().await;
        }
    }

    /// The value, as soon as there is one. `None` if there is none by `deadline`.
    pub async fn known_by(&mut self, deadline: Instant) -> Option<Arc<T>> {
        self.until(deadline, |_| true).await
    }

    /// The first value that `is_enough`, or at `deadline` the latest one.
    pub async fn until(&mut self, deadline: Instant, is_enough: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        let holds =
            |value: &Option<Value>| value.as_ref().and_then(|value| value.downcast_ref()).is_some_and(&is_enough);
        if !holds(&self.value.borrow()) {
            let _ = timeout_at(deadline, self.value.wait_for(holds)).await;
        }
        self.now()
    }
}
