//! Writes the access log on a thread of its own, so that a slow disk or a reader that stalls holds up no call.

use std::{
    fs::File,
    io::{self, Write},
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use moorline_model::routing::access_log::{AccessLog, Entry, Sink};
use tokio::sync::{Semaphore, SemaphorePermit};

/// The lines that wait may have this many bytes together. Further ones are dropped.
const MAX_WAITING: u32 = 4 << 20;
const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(1);

static ROOM: Semaphore = Semaphore::const_new(MAX_WAITING as usize);
static DROPPED: AtomicUsize = AtomicUsize::new(0);
static QUEUE: LazyLock<Sender<Line>> = LazyLock::new(|| {
    let (queue, lines) = mpsc::channel();
    if let Err(error) = std::thread::Builder::new().spawn(|| write_all(lines)) {
        tracing::error!(%error, "cannot start the thread that writes the access log");
    }
    queue
});

struct Line {
    sink: Sink,
    text: String,
    _room: SemaphorePermit<'static>,
}

pub(super) fn write(log: &AccessLog, entry: &Entry<'_>) {
    let text = log.line(entry);
    let Ok(room) = ROOM.try_acquire_many(text.len() as u32) else {
        DROPPED.fetch_add(1, Relaxed);
        return;
    };
    let _ = QUEUE.send(Line { sink: log.sink.clone(), text, _room: room });
}

/// Gives the lines that wait a moment to be written, before the sidecar ends.
pub async fn finish() {
    let _ = tokio::time::timeout(LAST_LINES_TIMEOUT, ROOM.acquire_many(MAX_WAITING)).await;
}

fn write_all(lines: Receiver<Line>) {
    let mut was_failing = false;
    for Line { sink, text, _room } in lines {
        let written = match &sink {
            Sink::Stdout => io::stdout().write_all(text.as_bytes()),
            Sink::Stderr => io::stderr().write_all(text.as_bytes()),
            Sink::File(path) => append(path, &text),
        };
        if let Err(error) = &written
            && !was_failing
        {
            tracing::error!(%error, ?sink, "cannot write the access log; a file needs a volume of the sidecar's");
        }
        was_failing = written.is_err();

        let dropped = DROPPED.swap(0, Relaxed);
        if dropped > 0 {
            tracing::warn!(dropped, "dropped lines of the access log, as they came faster than they could be written");
        }
    }
}

/// The file is opened for each line, so that it can be rotated at any time.
fn append(path: &str, text: &str) -> io::Result<()> {
    File::options().create(true).append(true).open(path)?.write_all(text.as_bytes())
}
