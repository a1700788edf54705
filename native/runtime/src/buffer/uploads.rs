//! The copies that GPUs keep of host buffers which they read again and again.
//!
//! They are only a cache. Each goes with its buffer's contents, and all of a GPU's go before an allocation on it fails.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::{Buffer, Result, gpu};

/// By the address of their [`Uploads`], and then by GPU.
static KEPT: Mutex<BTreeMap<(usize, usize), Buffer>> = Mutex::new(BTreeMap::new());

/// Stands for one host buffer's copies. It must not move once it has been used.
#[derive(Default)]
pub struct Uploads {
    /// The first copy is not kept, as most data is used only once.
    is_used: AtomicBool,
}

impl Uploads {
    /// Keeps even the first copy.
    pub fn expect_reuse(&self) {
        self.is_used.store(true, Relaxed);
    }

    /// `upload` is told whether its copy will be kept.
    pub fn get(&self, index: usize, upload: impl FnOnce(bool) -> Result<Buffer>) -> Result<Buffer> {
        if !self.is_used.swap(true, Relaxed) {
            return upload(false);
        }
        let key = (self.address(), index);
        let kept = KEPT.lock().get(&key).cloned();
        match kept.filter(|copy| !copy.gpu_memory().is_some_and(gpu::Memory::is_lost)) {
            Some(copy) => Ok(copy),
            None => upload(true).inspect(|copy| {
                let _freed_after_unlocking = KEPT.lock().insert(key, copy.clone());
            }),
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        if std::mem::take(self.is_used.get_mut()) {
            let keys = (self.address(), 0)..=(self.address(), usize::MAX);
            let _freed_after_unlocking: Vec<_> = KEPT.lock().extract_if(keys, |_, _| true).collect();
        }
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for Uploads {
    #[inline]
    fn drop(&mut self) {
        self.clear();
    }
}

/// What a GPU's copies take there.
#[cfg(feature = "gpu")]
pub fn kept_bytes(index: usize) -> usize {
    let kept = KEPT.lock();
    let copies = kept.iter().filter(|((_, gpu), _)| *gpu == index).filter_map(|(_, copy)| copy.gpu_memory());
    copies.map(gpu::Memory::size).sum()
}

/// Lets go of a GPU's copies, and says whether it had any. A run that is using one still holds it.
#[cfg(feature = "gpu")]
pub fn release_kept(index: usize) -> bool {
    let released: Vec<_> = KEPT.lock().extract_if(.., |&(_, gpu), _| gpu == index).collect();
    !released.is_empty()
}
