//! Keeps helper threads off the core of the thread that they help.
//!
//! Linux often wakes a thread on its waker's core, and can take tens of milliseconds to move it to an idle one.
//! Other systems are left to their schedulers.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux;

#[cfg(any(target_os = "linux", target_os = "android"))]
pub use linux::{claim_core, leave_claimed_core};

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn claim_core() {}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn leave_claimed_core() {}
