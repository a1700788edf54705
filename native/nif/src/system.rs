//! What belongs to the node as a whole: the library, the devices, the threads and the statistics.

use excubecl_runtime::{Device, GpuStats, MemoryStats, jit};
use rustler::types::atom;
use rustler::{Encoder, Env, Resource, ResourceArc, Term};

use crate::call::require;
use crate::error::{Error, Result};
use crate::terms::{decode, decode_device, encode_device};

export!(
    pin_library / 0,
    gpu_count / 0,
    best_gpu / 0,
    device_info / 1,
    device_open / 1,
    set_threads / 1,
    set_memory_limit / 1,
    stats / 0,
    live_bytes / 0
);

struct Pin;

#[rustler::resource_impl]
impl Resource for Pin {
    fn destructor(self, _: Env<'_>) {}
}

/// Purging the module would unmap the code under our threads, unless a resource with a destructor still lives.
fn pin_library<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    std::mem::forget(ResourceArc::new(Pin));
    Ok(atom::ok().encode(env))
}

fn gpu_count<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    require(Device::Gpu(0))?;
    Ok(Device::gpu_count().encode(env))
}

fn best_gpu<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    require(Device::Gpu(0))?;
    Ok(encode_device(env, Device::best_gpu()?))
}

fn device_info<'a>(env: Env<'a>, [device]: [Term<'a>; 1]) -> Result<Term<'a>> {
    let device = decode_device(device)?;
    require(device)?;
    let info = device.info()?;
    Ok(map!(env, {
        device: encode_device(env, device),
        backend: info.backend,
        name: info.name,
        version: env!("CARGO_PKG_VERSION"),
        gpu: device != Device::Cpu,
        software: info.software,
        threads: info.threads,
        mobile_ffi: true,
    }))
}

/// Gives the features that failed the device's self-check.
fn device_open<'a>(env: Env<'a>, [device]: [Term<'a>; 1]) -> Result<Term<'a>> {
    let device = decode_device(device)?;
    require(device)?;
    Ok(device.failed_features()?.encode(env))
}

fn set_threads<'a>(env: Env<'a>, [count]: [Term<'a>; 1]) -> Result<Term<'a>> {
    if excubecl_runtime::set_thread_count(decode::<u16>(count, "a number of threads")?.into()) {
        Ok(atom::ok().encode(env))
    } else {
        Err(Error::invalid("the number of threads cannot change once ExCubecl has run: restart the VM"))
    }
}

fn set_memory_limit<'a>(env: Env<'a>, [bytes]: [Term<'a>; 1]) -> Result<Term<'a>> {
    excubecl_runtime::set_memory_limit(decode(bytes, "a number of bytes")?);
    Ok(atom::ok().encode(env))
}

fn stats<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    let memory = MemoryStats::all().into_iter().map(|stats| {
        (
            encode_device(env, stats.device),
            map!(env, {
                live_bytes: stats.live_bytes,
                cached_bytes: stats.cached_bytes,
                pooled_bytes: stats.pooled_bytes,
            }),
        )
    });
    let cache = jit::cache_stats();
    let gpu = GpuStats::total();
    Ok(map!(env, {
        memory: Term::map_from_pairs(env, &memory.collect::<Vec<_>>()).expect("the devices are distinct"),
        cache: map!(env, { entries: cache.entries, bytes: cache.bytes, hits: cache.hits, misses: cache.misses }),
        shaders_compiled: gpu.shaders_compiled,
        gpu: map!(env, {
            dispatches: gpu.dispatches,
            submissions: gpu.submissions,
            waits: gpu.waits,
            bind_groups: gpu.bind_groups,
        }),
    }))
}

/// Of all devices together.
fn live_bytes<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    Ok(MemoryStats::all().iter().map(|stats| stats.live_bytes).sum::<usize>().encode(env))
}
