//! Bind groups, in a bounded cache. The pool gives a repeated run the same buffers, so it finds its groups here.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Gpu;
use super::buffer::Place;
use crate::Error;
use crate::kernel::{MAX_ARGUMENTS, Shader};

/// The dispatches of several large models. A full cache starts afresh.
const MAX_GROUPS: usize = 16 << 10;

/// A shader with its buffers.
#[derive(Clone)]
pub(super) struct Bound {
    pub pipeline: wgpu::ComputePipeline,
    pub group: wgpu::BindGroup,
}

/// A group serves every shader that reads and writes its buffers alike, because wgpu gives those one layout.
#[derive(PartialEq, Eq, Hash)]
struct Entry {
    part: u64,
    offset: u64,
    size: Option<wgpu::BufferSize>,
    writes: bool,
}

#[derive(Default)]
pub(super) struct Groups(Mutex<FxHashMap<Box<[Entry]>, wgpu::BindGroup>>);

impl Groups {
    /// A group keeps its buffers alive, so it must go when one of them leaves the pool.
    pub fn forget(&self, parts: &FxHashSet<u64>) {
        let is_stale = |key: &[Entry]| key.iter().any(|entry| parts.contains(&entry.part));
        let _freed_after_unlocking: Vec<_> = self.0.lock().extract_if(|key, _| is_stale(key)).collect();
    }

    fn insert(&self, key: Box<[Entry]>, group: wgpu::BindGroup) {
        let mut groups = self.0.lock();
        let _freed_after_unlocking = (groups.len() >= MAX_GROUPS).then(|| std::mem::take(&mut *groups));
        groups.insert(key, group);
        drop(groups);
    }
}

impl Gpu {
    pub(super) fn bind(&self, shader: &Arc<Shader>, places: &[Place]) -> Result<Bound, Error> {
        let (pipeline, layout) = self.pipeline(shader)?;
        let entry = |(Place { part, binding }, &writes): (&Place, &bool)| Entry {
            part: *part,
            offset: binding.offset,
            size: binding.size,
            writes,
        };
        let key: SmallVec<[_; 8]> = places.iter().zip(&shader.writes).map(entry).collect();
        if let Some(group) = self.groups.0.lock().get(&key[..]) {
            return Ok(Bound { pipeline, group: group.clone() });
        }
        self.counters.bind_groups.count();
        let buffers = places.iter().map(|place| place.binding.clone());
        let group = self.guarded(|| group(&self.device, &layout, buffers, &self.arguments))?;
        self.groups.insert(key.into_boxed_slice(), group.clone());
        Ok(Bound { pipeline, group })
    }
}

/// Of these buffers, and then the arguments.
pub(super) fn group<'a>(
    device: &wgpu::Device,
    layout: &wgpu::BindGroupLayout,
    buffers: impl IntoIterator<Item = wgpu::BufferBinding<'a>>,
    arguments: &'a wgpu::Buffer,
) -> wgpu::BindGroup {
    let size = wgpu::BufferSize::new(MAX_ARGUMENTS as u64 * 4);
    let buffers = buffers.into_iter().chain([wgpu::BufferBinding { buffer: arguments, offset: 0, size }]);
    let entry = |(buffer, binding)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(buffer) };
    let entries: Vec<_> = buffers.zip(0..).map(entry).collect();
    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
}
