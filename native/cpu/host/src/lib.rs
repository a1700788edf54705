//! What every CPU kernel shares: its view of host memory, its threads and its instruction set.

mod context;
mod convert;
mod level;
mod limit;
mod memory;
mod operand;
mod placement;
mod prefetch;
mod scratch;
mod threads;

pub use context::{Context, Worker};
pub use convert::{encode_bf16, narrow, widen};
pub use fearless_simd;
pub use level::{has_fused_multiply_add, level, level_name, levels};
pub use limit::set_memory_limit;
pub use memory::{KeepPooled, Memory, MemoryStats, memory_stats, trim};
pub use operand::{Input, OutOfMemory, Output};
pub use prefetch::{CACHE_LINE, prefetch, prefetch_near};
pub use scratch::{Scratch, release_scratch};
pub use threads::{awake_helpers, dismiss_helpers, set_thread_count, thread_count};
