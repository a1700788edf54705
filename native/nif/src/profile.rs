//! Which runs are timed, and their timings as terms.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use excubecl_runtime::Profile;
use rustler::{Encoder, Env, Resource, ResourceArc, Term};

use crate::error::Result;

export!(profile_everything / 0);

static WATCHES: AtomicUsize = AtomicUsize::new(0);

/// While one lives, every run that starts is timed. It goes with its process, however that ends.
struct Watch;

#[rustler::resource_impl]
impl Resource for Watch {
    fn destructor(self, _: Env<'_>) {
        WATCHES.fetch_sub(1, Relaxed);
    }
}

fn profile_everything<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    WATCHES.fetch_add(1, Relaxed);
    Ok(ResourceArc::new(Watch).encode(env))
}

#[inline]
pub fn is_everything_timed() -> bool {
    WATCHES.load(Relaxed) > 0
}

/// `:totals` has `{step, calls, nanoseconds}` for each step that ran, and `:events` has `{step, start, nanoseconds}`.
pub fn encode(env: Env, Profile { totals, events, .. }: Profile) -> Term {
    let nanoseconds = |time: Duration| time.as_nanos() as u64;
    let totals = totals.iter().enumerate().filter(|(_, total)| total.calls > 0);
    let totals = totals.map(|(step, total)| (step, total.calls, nanoseconds(total.time)));
    let events = events.iter().map(|event| (event.step, nanoseconds(event.start), nanoseconds(event.time)));
    map!(env, { totals: totals.collect::<Vec<_>>(), events: events.collect::<Vec<_>>() })
}
