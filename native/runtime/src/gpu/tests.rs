//! The janitor and a device that an app shares.

#[path = "../../../gpu/tests/support/adapter.rs"]
mod adapter;

use std::sync::OnceLock;

use excubecl_gpu::{Gpu, Limits};
use excubecl_ir::{DType, Type};

use super::texture::{adopt, unshare};
use super::{OPEN, count, janitor, open};
use crate::{Buffer, Device};

/// One test, because the janitor visits every shared device of the process.
#[test]
fn the_janitor_neither_submits_to_a_shared_device_nor_keeps_it_in_use() {
    if !adapter::is_present(count()) {
        return;
    }
    let device = adopt(Gpu::open(0, Limits::PORTABLE).unwrap());
    let Device::Gpu(index) = device else { unreachable!() };
    let usage = || open(index).unwrap().usage();

    let buffer = Buffer::from_bytes(device, Type::new(DType::F32, 4), &[0; 16]).unwrap();
    assert!(unshare(device).unwrap_err().to_string().contains("in use"));
    // This upload is still waiting for a submission when its buffer goes to the pool.
    open(index).unwrap().upload(buffer.ty(), &[0; 16]).unwrap();
    let before = usage();
    assert!(before.pooled_bytes > 0);
    drop(buffer);
    janitor::sweep();
    assert_eq!((usage().pooled_bytes, usage().submissions), (0, before.submissions));
    device.sync().unwrap();
    assert_eq!(usage().submissions, before.submissions + 1);

    // The visit lasts until `unshare` has either given its answer or begun to wait for the lock.
    let unsharing = OnceLock::new();
    janitor::visit_shared(|_| {
        let thread = unsharing.get_or_init(|| std::thread::spawn(move || unshare(device)));
        while !thread.is_finished() && OPEN.try_read().is_some() {
            std::thread::yield_now();
        }
    });
    assert_eq!(unsharing.into_inner().unwrap().join().unwrap(), Ok(()));
    assert!(!OPEN.read().contains_key(&index));
}
