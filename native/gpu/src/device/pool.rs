//! Freed device memory, kept for reuse.
//!
//! Of the buffers that fit, it always gives the one that was made first. So a run that is repeated gets the same
//! buffer for each of its values. Temporaries have a shelf of their own, so that results which are still held do not
//! disturb that.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// Keeps the count of a driver's objects low.
const MAX_POOLED_BUFFERS: usize = 1024;

/// One of the driver's buffers.
pub(super) struct Part {
    /// They are numbered as they are made.
    pub id: u64,
    pub is_temporary: bool,
    pub buffer: wgpu::Buffer,
}

#[derive(Default)]
pub(super) struct Pool(Mutex<Shelves>);

#[derive(Default)]
struct Shelves {
    /// By shelf, size and id, each with the time at which it was freed.
    free: BTreeMap<(bool, usize, u64), (u64, Part)>,
    free_bytes: usize,
    live_bytes: usize,
    /// Gives ids and times.
    clock: u64,
}

impl Part {
    pub fn size(&self) -> usize {
        self.buffer.size() as usize
    }
}

impl Pool {
    /// Live and pooled.
    pub fn bytes(&self) -> (usize, usize) {
        let shelves = self.0.lock();
        (shelves.live_bytes, shelves.free_bytes)
    }

    /// Takes in a new buffer, as a live one.
    pub fn adopt(&self, buffer: wgpu::Buffer, is_temporary: bool) -> Part {
        let mut shelves = self.0.lock();
        shelves.live_bytes += buffer.size() as usize;
        Part { id: shelves.tick(), is_temporary, buffer }
    }

    pub fn take(&self, size: usize, is_temporary: bool) -> Option<Part> {
        let mut shelves = self.0.lock();
        let key = *shelves.free.range((is_temporary, size, 0)..=(is_temporary, size, u64::MAX)).next()?.0;
        shelves.free_bytes -= size;
        shelves.live_bytes += size;
        shelves.free.remove(&key).map(|(_, part)| part)
    }

    pub fn give_back(&self, part: Part) {
        let mut shelves = self.0.lock();
        let (size, now) = (part.size(), shelves.tick());
        shelves.live_bytes -= size;
        shelves.free_bytes += size;
        shelves.free.insert((part.is_temporary, size, part.id), (now, part));
    }

    /// Gives up the longest unused. Freeing them can wait for the driver, so it is left to the caller.
    pub fn shrink_to(&self, bytes: usize) -> Vec<Part> {
        let shelves = &mut *self.0.lock();
        let is_over = |shelves: &Shelves| shelves.free_bytes > bytes || shelves.free.len() > MAX_POOLED_BUFFERS;
        let mut surplus = Vec::new();
        if is_over(shelves) {
            let mut by_age: Vec<_> = shelves.free.iter().map(|(&key, &(freed, _))| (freed, key)).collect();
            by_age.sort_unstable();
            for (_, key @ (_, size, _)) in by_age {
                if !is_over(shelves) {
                    break;
                }
                shelves.free_bytes -= size;
                surplus.extend(shelves.free.remove(&key).map(|(_, part)| part));
            }
        }
        surplus
    }
}

impl Shelves {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
