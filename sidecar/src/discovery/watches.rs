//! Values that are read from Consul on first use and then watched, so that the proxy holds only what it calls.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use crate::tasks::BackgroundTasks;

/// How long a connection waits for what the proxy does not know yet.
pub const LOOKUP: Duration = Duration::from_secs(2);
/// What vanishes all at once was most likely lost by Consul, and its controller will put it back.
const VANISHED_GRACE: Duration = Duration::from_secs(10);

/// The value is `None` until Consul has answered.
pub type Sender<V> = watch::Sender<Option<V>>;

/// Over HTTP/1.1 each watch holds one of the 200 connections that Consul allows a client. Past `capacity`, the one
/// that was used longest ago ends.
pub struct Watches<K, V> {
    capacity: usize,
    open: Mutex<HashMap<K, Open<V>>>,
}

struct Open<V> {
    watched: Watched<V>,
    last_used: Instant,
}

#[derive(Clone)]
pub struct Watched<V> {
    value: watch::Receiver<Option<V>>,
    /// Ends the watch with its last holder. `None` for one that ends with the background tasks.
    _task: Option<Arc<AbortOnDropHandle<()>>>,
}

impl<K: Clone + Eq + Hash, V: Clone> Watches<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, open: Mutex::default() }
    }

    pub fn get<F>(&self, key: &K, follow: impl FnOnce(Sender<V>) -> F) -> Watched<V>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = open.get_mut(key) {
            known.last_used = Instant::now();
            return known.watched.clone();
        }
        if open.len() >= self.capacity
            && let Some((idlest, _)) = open.iter().min_by_key(|(_, known)| known.last_used)
        {
            let idlest = idlest.clone();
            open.remove(&idlest);
        }
        let watched = Watched::start(follow);
        open.insert(key.clone(), Open { watched: watched.clone(), last_used: Instant::now() });
        watched
    }
}

impl<V: Clone> Watched<V> {
    pub fn start<F: Future<Output = ()> + Send + 'static>(follow: impl FnOnce(Sender<V>) -> F) -> Self {
        let (sender, value) = watch::channel(None);
        Self { value, _task: Some(Arc::new(AbortOnDropHandle::new(tokio::spawn(follow(sender))))) }
    }

    /// The watch ends when `tasks` do, and its last value stays.
    pub fn start_among<F>(tasks: &mut BackgroundTasks, follow: impl FnOnce(Sender<V>) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, value) = watch::channel(None);
        tasks.spawn(follow(sender));
        Self { value, _task: None }
    }

    pub fn now(&self) -> Option<V> {
        self.value.borrow().clone()
    }

    pub async fn first(&mut self) -> Option<V> {
        self.value.wait_for(Option::is_some).await.ok()?.clone()
    }

    /// The value, as soon as there is one. `None` if Consul has not answered by `deadline`.
    pub async fn known_by(&mut self, deadline: Instant) -> Option<V> {
        self.until(deadline, |_| true).await
    }

    /// The first value that `is_enough`, or at `deadline` the latest one.
    pub async fn until(&mut self, deadline: Instant, is_enough: impl Fn(&V) -> bool) -> Option<V> {
        let holds = |value: &Option<V>| value.as_ref().is_some_and(&is_enough);
        if !holds(&self.value.borrow()) {
            let _ = timeout_at(deadline, self.value.wait_for(holds)).await;
        }
        self.now()
    }
}

/// The next answer of a watch. One that is empty, after one that was not, is held back in case all returns.
pub async fn next_lasting<T>(
    watch: &mut moorline_consul::Watch,
    what: &str,
    read: impl Fn(&moorline_consul::Reply) -> Result<Vec<T>, moorline_consul::Error> + Copy,
    had_any: bool,
) -> Vec<T> {
    let mut listed = watch.next_good(what, read).await;
    let comeback = async {
        while had_any && listed.is_empty() {
            listed = watch.next_good(what, read).await;
        }
    };
    let _ = timeout(VANISHED_GRACE, comeback).await;
    listed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_watch_among_the_background_tasks_ends_with_them_though_it_is_still_held() {
        let mut tasks = BackgroundTasks::new();
        let mut watched = Watched::start_among(&mut tasks, |sender| async move {
            sender.send_replace(Some(7));
            std::future::pending().await
        });
        assert_eq!(watched.first().await, Some(7));

        tasks.shutdown().await;
        assert!(watched.value.has_changed().is_err(), "the task still has its sender");
        assert_eq!(watched.now(), Some(7));
    }

    #[tokio::test]
    async fn the_watch_that_was_used_longest_ago_makes_room() {
        let watches = Watches::<u8, ()>::new(2);
        let started = Mutex::new(Vec::new());
        for key in [1, 2, 1, 3, 1, 2] {
            watches.get(&key, |_| {
                started.lock().unwrap().push(key);
                async {}
            });
        }
        assert_eq!(*started.lock().unwrap(), [1, 2, 3, 2]);
    }
}
