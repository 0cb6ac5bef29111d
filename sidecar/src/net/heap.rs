//! The sidecar's allocator. glibc's would keep for ever what one burst of connections has used.

use std::time::Duration;

use mimalloc::MiMalloc;
use stats_alloc::StatsAlloc;

/// `main` makes this the global allocator.
pub static HEAP: StatsAlloc<MiMalloc> = StatsAlloc::new(MiMalloc);

/// Memory that is given back costs page faults if it is needed again, so that is not done more often than this.
const GIVE_BACK_PERIOD: Duration = Duration::from_secs(2);

pub fn bytes_in_use() -> u64 {
    let heap = HEAP.stats();
    heap.bytes_allocated.saturating_sub(heap.bytes_deallocated) as u64
}

/// mimalloc gives freed memory back only in the course of later allocations, which a sidecar at rest does not make.
pub async fn keep_giving_back() {
    loop {
        tokio::time::sleep(GIVE_BACK_PERIOD).await;
        mimalloc::collect(true);
    }
}
