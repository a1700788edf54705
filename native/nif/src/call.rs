//! How a Rust function becomes a NIF that raises its errors and chooses its own scheduler.
//!
//! A plain call costs 0.3 µs and a dirty one over 5, so a function first looks at its arguments. If the work is
//! long, [`require`] ends the call, and the VM makes it again on a dirty scheduler. So a function must change
//! nothing before its last `require`.

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use excubecl_runtime::Device;
use rustler::sys::{self, ErlNifEnv, ErlNifTerm};
use rustler::{Env, SchedulerFlags, Term};

use crate::error::{Error, Result};

/// The most estimated nanoseconds of work that a normal scheduler is given, well under its millisecond.
pub const INLINE_BUDGET: u64 = 400_000;

/// Copying this much to fresh pages takes about [`INLINE_BUDGET`].
const MAX_INLINE_COPY: usize = 512 << 10;

type Entry = unsafe extern "C" fn(*mut ErlNifEnv, c_int, *const ErlNifTerm) -> ErlNifTerm;

/// Exports functions of the form `fn(Env<'a>, [Term<'a>; arity]) -> Result<Term<'a>>`.
macro_rules! export {
    ($($name:ident / $arity:literal),* $(,)?) => {$(
        const _: () = {
            use rustler::sys::{ErlNifEnv, ErlNifTerm};
            const NAME: *const std::ffi::c_char = concat!(stringify!($name), "\0").as_ptr().cast();
            unsafe extern "C" fn entry(env: *mut ErlNifEnv, _: std::ffi::c_int, terms: *const ErlNifTerm) -> ErlNifTerm {
                // SAFETY: the VM passes the caller's environment, and as many terms as the arity.
                unsafe { $crate::call::call::<$arity>(env, terms, NAME, entry, $name) }
            }
            rustler::codegen_runtime::inventory::submit!(rustler::Nif { name: NAME, arity: $arity, flags: 0, raw_func: entry });
        };
    )*};
}

/// # Safety
/// `env` and the `N` terms are those of a call of `entry`, whose name is the C string `name`.
#[inline]
pub unsafe fn call<const N: usize>(
    env: *mut ErlNifEnv,
    terms: *const ErlNifTerm,
    name: *const c_char,
    entry: Entry,
    function: for<'a> fn(Env<'a>, [Term<'a>; N]) -> Result<Term<'a>>,
) -> ErlNifTerm {
    // SAFETY: the environment is the current call's, and neither it nor its terms outlive this function.
    let scope = unsafe { Env::new(&env, env) };
    // SAFETY: as above, and there are `N` terms.
    let arguments = std::array::from_fn(|index| unsafe { Term::new(scope, *terms.add(index)) });
    match guarded(|| function(scope, arguments)) {
        Ok(term) => term.as_c_arg(),
        // SAFETY: this is the same call again, and its result is returned at once, as the VM requires.
        Err(Error::Reschedule(flags)) => unsafe {
            sys::enif_schedule_nif(env, name, flags as c_int, entry, N as c_int, terms)
        },
        // SAFETY: the term belongs to this environment.
        Err(error) => unsafe { sys::enif_raise_exception(env, error.exception(scope).as_c_arg()) },
    }
}

/// Makes a panic an error.
#[inline]
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(excubecl_runtime::Error::from_panic(panic).into()))
}

pub fn is_on_normal_scheduler() -> bool {
    // SAFETY: it only reads a thread-local of the VM.
    unsafe { sys::enif_thread_type() == sys::ERL_NIF_THR_NORMAL_SCHEDULER }
}

/// Leaves a normal scheduler, for one that suits long work on the device, such as a call of a GPU's driver. What waits
/// for a GPU's work goes to [`crate::workers::GPU`] instead.
pub fn require(device: Device) -> Result<()> {
    match device {
        _ if !is_on_normal_scheduler() => Ok(()),
        Device::Cpu => Err(Error::Reschedule(SchedulerFlags::DirtyCpu)),
        Device::Gpu(_) => Err(Error::Reschedule(SchedulerFlags::DirtyIo)),
    }
}

/// As [`require`], if copying so many bytes within host memory is long work.
pub fn require_for_copy(env: Env, bytes: usize) -> Result<()> {
    if bytes > MAX_INLINE_COPY {
        return require(Device::Cpu);
    }
    charge(env, bytes as u64 * INLINE_BUDGET / MAX_INLINE_COPY as u64);
    Ok(())
}

/// Counts work against the caller's time slice of a millisecond.
pub fn charge(env: Env, nanoseconds: u64) {
    let percent = (nanoseconds / 10_000).min(100);
    if percent > 0 && is_on_normal_scheduler() {
        rustler::schedule::consume_timeslice(env, percent as i32);
    }
}
