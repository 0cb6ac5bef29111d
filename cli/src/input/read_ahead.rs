//! Parses documents on a second thread, while the first takes in their objects. Each is about half of the work.

use std::sync::mpsc::{self, SendError, SyncSender};

use super::{
    objects::{Object, objects},
    source::{Document, Source},
};

/// Documents are handed over with about this much text at a time, as each hand-over may have to wake a thread.
const BATCH_BYTES: usize = 64 << 10;
/// With so few waiting, a large input is never in memory twice.
const BATCHES_AHEAD: usize = 2;

type Batch<'a> = Vec<(&'a Source, anyhow::Result<Document>)>;

/// Calls `take` with each object, in the order of the input, and stops at the first error.
pub fn for_each_object<'a>(
    sources: &'a [Source],
    mut take: impl FnMut(Object<'a>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    std::thread::scope(|scope| {
        let (sender, batches) = mpsc::sync_channel(BATCHES_AHEAD);
        scope.spawn(move || parse_all(sources, &sender));
        for (source, document) in batches.into_iter().flatten() {
            for object in objects(source, document?)? {
                take(object)?;
            }
        }
        Ok(())
    })
}

/// Fails once the other thread has met an error, and wants no more.
fn parse_all<'a>(sources: &'a [Source], batches: &SyncSender<Batch<'a>>) -> Result<(), SendError<Batch<'a>>> {
    let mut batch = Batch::new();
    let mut bytes = 0;
    for source in sources {
        for document in source.documents() {
            bytes += match &document {
                Ok(Document { span: Some(span), .. }) => span.len(),
                _ => BATCH_BYTES,
            };
            batch.push((source, document));
            if bytes >= BATCH_BYTES {
                batches.send(std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
    }
    batches.send(batch)
}
