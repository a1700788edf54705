//! A [`Function`] as bytes: a magic string, the function in postcard's form, and a CRC-32 of both.
//!
//! The form follows the IR's types, so only the version that wrote a recording is sure to read it.

use excubecl_ir::Function;
use postcard::de_flavors::{Flavor, Slice};
use serde::Deserialize;

use crate::jit::on_large_stack;
use crate::{Error, Result};

pub const MAGIC: &[u8; 8] = b"EXCBGRF1";

/// Ample for the deepest nesting allowed, and a quarter of the stack that decoding runs on.
const MAX_STACK_USE: usize = 4 << 20;

pub fn encode(function: &Function) -> Result<Vec<u8>> {
    let mut bytes = on_large_stack(|| postcard::to_extend(function, MAGIC.to_vec()).map_err(Error::invalid))?;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Ok(bytes)
}

/// The function is not yet verified: compiling does that.
pub fn decode(bytes: &[u8]) -> Result<Function> {
    let (checked, checksum) = bytes.split_last_chunk().unwrap_or((&[], &[0; 4]));
    let body = checked.strip_prefix(MAGIC).ok_or_else(|| Error::invalid("not a graph recorded by ExCubecl"))?;
    if crc32fast::hash(checked) != u32::from_le_bytes(*checksum) {
        return Err(Error::invalid("the recorded graph is damaged: its checksum is wrong"));
    }
    on_large_stack(|| {
        let source = Shallow { slice: Slice::new(body), base: stack_position() };
        let function = Function::deserialize(&mut postcard::Deserializer::from_flavor(source));
        let function = function.map_err(|error| Error::invalid(format!("cannot read the recorded graph: {error}")))?;
        // Even dropping a graph recurses, so one that is too deep must not leave this stack.
        crate::jit::check_nesting(&function.graph).map(|()| function)
    })
}

/// Stops giving bytes when the decoder has recursed too far, since postcard sets no limit.
struct Shallow<'de> {
    slice: Slice<'de>,
    base: usize,
}

fn stack_position() -> usize {
    let marker = 0u8;
    std::hint::black_box(&raw const marker).addr()
}

impl<'de> Flavor<'de> for Shallow<'de> {
    type Remainder = &'de [u8];
    type Source = &'de [u8];

    fn pop(&mut self) -> postcard::Result<u8> {
        let is_shallow = self.base.abs_diff(stack_position()) < MAX_STACK_USE;
        if is_shallow { self.slice.pop() } else { Err(postcard::Error::DeserializeBadEncoding) }
    }

    fn size_hint(&self) -> Option<usize> {
        self.slice.size_hint()
    }

    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'de [u8]> {
        self.slice.try_take_n(count)
    }

    fn finalize(self) -> postcard::Result<&'de [u8]> {
        self.slice.finalize()
    }
}
