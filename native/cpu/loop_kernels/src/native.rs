//! Makes machine code of a loop that has run for long enough, on a thread of its own.

mod carried;
mod translate;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use cranelift_codegen::ir::Function;
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Module, default_libcall_names};

use crate::code::Code;
use crate::frame::Entry;

/// Compiling an op takes about as long as interpreting it this many times.
const HOT_REPEATS: u64 = 1500;

/// Longer code would keep the compiler for seconds.
const MAX_OPS: usize = 64 << 10;

/// The code spills to its caller's stack, and that of a dirty scheduler has 320 KB in all.
const MAX_STACK_BYTES: u32 = 64 << 10;

/// One loop is compiled at a time, so that many hot loops take one core.
static TURN: Mutex<()> = Mutex::new(());

pub struct Compiler {
    code: Arc<Code>,
    interpreted_ops: AtomicU64,
    /// Holds nothing if the code is too large, or the system refuses executable memory. The interpreter then goes on.
    native: Arc<OnceLock<Option<Native>>>,
}

struct Native {
    entry: Entry,
    _memory: Memory,
    /// The machine code has the addresses of its operations and requests.
    _code: Arc<Code>,
}

struct Memory(Option<JITModule>);

// SAFETY: the module is touched only to free its memory, by whichever thread drops it.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives no access to it.
unsafe impl Sync for Memory {}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(module) = self.0.take() {
            // SAFETY: a run borrows its loop kernel, which owns this, so the code is not running.
            unsafe { module.free_memory() }
        }
    }
}

impl Compiler {
    pub fn new(code: Code) -> Compiler {
        Compiler { code: code.into(), interpreted_ops: AtomicU64::new(0), native: Arc::default() }
    }

    #[inline]
    pub fn native(&self) -> Option<Entry> {
        Some(self.native.get()?.as_ref()?.entry)
    }

    /// Notes that the interpreter has done this many ops, and starts compiling when they make the code hot.
    #[inline]
    pub fn count(&self, ops: u64) {
        let hot = HOT_REPEATS * self.code.ops.len() as u64;
        if ops == 0 || self.interpreted_ops.load(Relaxed) >= hot {
            return;
        }
        let before = self.interpreted_ops.fetch_add(ops, Relaxed);
        if before < hot && before + ops >= hot {
            let (native, code) = (Arc::downgrade(&self.native), self.code.clone());
            // Without a thread, the interpreter goes on.
            let _ = std::thread::Builder::new().name("excubecl-codegen".into()).spawn(move || {
                let _turn = TURN.lock();
                if let Some(native) = native.upgrade() {
                    native.get_or_init(|| compile(&code));
                }
            });
        }
    }

    pub fn compile_now(&self) -> bool {
        self.native.get_or_init(|| compile(&self.code)).is_some()
    }
}

fn compile(code: &Arc<Code>) -> Option<Native> {
    // Cranelift has no 32-bit targets, and the code takes addresses for u64.
    (cfg!(target_pointer_width = "64") && code.ops.len() <= MAX_OPS).then_some(())?;
    let flags = [
        ("opt_level", "speed"),
        ("enable_verifier", "false"),
        ("enable_pinned_reg", "true"),
        // Windows grows a stack a page at a time, so a frame that skipped a page would crash.
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ];
    let mut memory = Memory(Some(JITModule::new(JITBuilder::with_flags(&flags, default_libcall_names()).ok()?)));
    let module = memory.0.as_mut()?;
    let target = module.target_config();
    let serve = define(module, |function| translate::serve_keeping_registers(function, target))?;
    let entry = define(module, |function| translate::translate(code, function, target, serve))?;
    // SAFETY: `translate` gives the function the signature of `Entry`, in the platform's convention.
    let entry = unsafe { std::mem::transmute::<*const u8, Entry>(entry) };
    Some(Native { entry, _memory: memory, _code: code.clone() })
}

/// Gives the address of the function's machine code.
fn define(module: &mut JITModule, write: impl FnOnce(&mut Function)) -> Option<*const u8> {
    let mut context = module.make_context();
    write(&mut context.func);
    let function = module.declare_anonymous_function(&context.func.signature).ok()?;
    module.define_function(function, &mut context).ok()?;
    (context.compiled_code()?.buffer.frame_layout()?.frame_to_fp_offset <= MAX_STACK_BYTES).then_some(())?;
    module.finalize_definitions().ok()?;
    Some(module.get_finalized_function(function))
}
