//! From recorded [`Code`] to WGSL, through CubeCL.
//!
//! Recording takes microseconds and compiling milliseconds, so the code is the key of a cache. It holds no
//! size, stride or constant: those are arguments, which also keeps compilers from folding `x * 0`.

mod call;
mod code;
mod cube;
pub(crate) mod link;
pub(crate) mod matrix;
mod ops;
mod value;

use std::sync::{Arc, LazyLock};

pub(crate) use code::{Array, Atomic, Binding, Code, Recorder, THREADS, Variable};
pub(crate) use ops::Op;
use quick_cache::sync::Cache;
pub(crate) use value::{Condition, Value};

use crate::kernel::Shader;
use crate::{Unsupported, on_deep_stack};

/// As many as a device keeps pipelines for.
static SHADERS: LazyLock<Cache<Arc<Code>, Arc<Shader>>> = LazyLock::new(|| Cache::new(1024));

pub(crate) fn compile(code: Code) -> Result<Arc<Shader>, Unsupported> {
    let code = Arc::new(code);
    SHADERS.get_or_insert_with(&code, || {
        let wgsl = on_deep_stack(|| cube::to_wgsl(&code)).flatten();
        Ok(Arc::new(Shader {
            wgsl: wgsl.map_err(|reason| Unsupported(format!("CubeCL could not compile it: {reason}")))?,
            writes: code.bindings.iter().map(|binding| binding.writes).collect(),
            trusted: true,
            digest: Default::default(),
        }))
    })
}
