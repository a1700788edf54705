//! Shares out work that is slow for each item, such as compiling shaders.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Planning a kernel recurses a little. Compilers get deeper stacks of their own.
const STACK: usize = 8 << 20;

/// What `work` gives for each item, in order. The caller works too, and is alone with a single item.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let work_on_next = || {
        let at = next.fetch_add(1, Relaxed);
        items.get(at).map(|item| (at, work(item)))
    };
    let take_share = || std::iter::from_fn(work_on_next).collect::<Vec<_>>();
    let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let mut results = thread::scope(|scope| {
        let builder = || thread::Builder::new().name("excubecl-gpu".into()).stack_size(STACK);
        let helpers: Vec<_> = (1..threads).filter_map(|_| builder().spawn_scoped(scope, take_share).ok()).collect();
        let mut results = take_share();
        results
            .extend(helpers.into_iter().flat_map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic))));
        results
    });
    results.sort_unstable_by_key(|&(at, _)| at);
    results.into_iter().map(|(_, result)| result).collect()
}
