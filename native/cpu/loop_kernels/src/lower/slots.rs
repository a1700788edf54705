//! Where a loop's slots live, and the code that reads, moves and releases them.
//!
//! A slot of a few elements lives in the frame, where a move is a copy and a release is nothing. A larger one keeps its
//! buffer, behind a handle.

use std::mem::offset_of;

use excubecl_host::Memory;
use excubecl_ir::{Binary, Compare, DType, Lane, Move, Scalar, Slot, Type};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Lowering;
use crate::Handle;
use crate::code::{Home, Request, Value};
use crate::unroll::Operand;

/// Copying more elements would cost more than exchanging handles.
const MAX_FRAME_LEN: usize = 16;

/// Released buffers of up to this size stay for the next trip, until there are this many bytes of them.
const MAX_KEPT_SIZE: usize = 16 << 10;
const MAX_KEPT_BYTES: usize = 256 << 10;

impl Lowering<'_> {
    pub(super) fn input(&mut self, slot: Slot) -> Operand {
        let handle = match self.home(slot) {
            Home::Elements { start, .. } => return Operand::Frame(start),
            Home::Handle(offset) => self.builder.read(offset, DType::U64),
        };
        let address = self.field(handle, offset_of!(Handle, readable));
        self.request_if(Compare::Equal, address, Request::Missing(slot), handle);
        Operand::Address(address)
    }

    pub(super) fn output(&mut self, slot: Slot) -> Operand {
        let handle = match self.home(slot) {
            Home::Elements { start, .. } => return Operand::Frame(start),
            Home::Handle(offset) => self.builder.read(offset, DType::U64),
        };
        self.largest_write = self.largest_write.max(self.program.slots[slot].size());
        let address = self.field(handle, offset_of!(Handle, writable));
        self.request_if(Compare::Equal, address, Request::Write, handle);
        Operand::Address(self.field(handle, offset_of!(Handle, writable)))
    }

    pub(super) fn literal(&mut self, literal: usize, to: Slot) {
        let (start, dtype, _) = self.cells(to);
        if let Home::Handle(_) = self.home(to) {
            let (always, handle) = (self.builder.constant(Lane::U32, 1), self.builder.read(start, dtype));
            return self.builder.request(always, Request::Literal(literal), [handle; 2]);
        }
        let bits_type = if dtype.is_narrow_float() { [DType::U8, DType::U16][dtype.size() - 1] } else { dtype };
        for (at, bytes) in self.survey.literals[literal].chunks(dtype.size()).enumerate() {
            let value = self.builder.constant(bits_type.lane(), Scalar::read(bytes, bits_type).0);
            self.builder.write(start + at * dtype.size(), dtype, value);
        }
    }

    pub(super) fn release(&mut self, slot: Slot) {
        let handle = match self.home(slot) {
            Home::Elements { start, size } => return self.builder.discard(start..start + size),
            Home::Handle(offset) => self.builder.read(offset, DType::U64),
        };
        let mut address = self.field(handle, offset_of!(Handle, readable));
        if self.kept.contains(&slot) {
            let writable = self.field(handle, offset_of!(Handle, writable));
            address = self.builder.binary(Binary::BitwiseXor, Lane::U64, address, writable);
        }
        self.request_if(Compare::NotEqual, address, Request::Release, handle);
    }

    /// Reads every source before it writes any destination.
    pub(super) fn assign(&mut self, moves: &[Move]) -> Option<()> {
        let destinations: FxHashSet<_> = moves.iter().map(|moved| moved.to).collect();
        let mut emptied = FxHashSet::default();
        let are_filled =
            moves.iter().all(|moved| !emptied.contains(&moved.from) && (moved.keep || emptied.insert(moved.from)));
        let is_lost = |moved: &Move| destinations.contains(&moved.from) && !emptied.contains(&moved.from);
        (are_filled && destinations.len() == moves.len() && !moves.iter().any(is_lost)).then_some(())?;

        let mut contents: Vec<_> = moves.iter().map(|moved| self.contents(moved.from)).collect();
        // The handles that lose their slots go to the moves that share a buffer, and to the slots that are emptied.
        // The compiler releases a slot before it moves anything there, so they hold nothing that must go.
        let mut spare: FxHashMap<Type, Vec<Value>> = FxHashMap::default();
        for moved in moves.iter().rev().filter(|moved| !emptied.contains(&moved.to)) {
            if let Home::Handle(offset) = self.home(moved.to) {
                spare.entry(self.program.slots[moved.to]).or_default().push(self.builder.read(offset, DType::U64));
            }
        }
        let mut vacated = vec![];
        for (moved, contents) in moves.iter().zip(&mut contents) {
            let is_vacated = !moved.keep && !destinations.contains(&moved.from);
            let Home::Handle(offset) = self.home(moved.from) else {
                vacated.extend(is_vacated.then_some(moved.from));
                continue;
            };
            if moved.keep || is_vacated {
                let handle = spare.get_mut(&self.program.slots[moved.from])?.pop()?;
                if is_vacated {
                    self.builder.write(offset, DType::U64, handle);
                } else {
                    let always = self.builder.constant(Lane::U32, 1);
                    self.builder.request(always, Request::Share, [handle, contents[0]]);
                    contents[0] = handle;
                }
            }
        }
        for (moved, contents) in moves.iter().zip(contents) {
            let (start, dtype, _) = self.cells(moved.to);
            contents
                .into_iter()
                .enumerate()
                .for_each(|(at, value)| self.builder.write(start + at * dtype.size(), dtype, value));
        }
        vacated.into_iter().for_each(|slot| self.release(slot));
        Some(())
    }

    /// What the frame holds for the slot: its elements, or its handle.
    pub(super) fn contents(&mut self, slot: Slot) -> Vec<Value> {
        let (start, dtype, len) = self.cells(slot);
        (0..len).map(|at| self.builder.read(start + at * dtype.size(), dtype)).collect()
    }

    /// The start, type and number of its contents.
    fn cells(&mut self, slot: Slot) -> (usize, DType, usize) {
        let Type { dtype, len } = self.program.slots[slot];
        match self.home(slot) {
            Home::Elements { start, .. } => (start, dtype, len),
            Home::Handle(offset) => (offset, DType::U64, 1),
        }
    }

    fn field(&mut self, handle: Value, offset: usize) -> Value {
        let at = self.builder.element(handle, offset, DType::U64);
        self.builder.load(at)
    }

    /// If the address compares so with 0.
    fn request_if(&mut self, op: Compare, address: Value, request: Request, handle: Value) {
        let condition = self.builder.compare_to(op, Lane::U64, address, 0);
        self.builder.request(condition, request, [handle; 2]);
    }

    pub(super) fn home(&mut self, slot: Slot) -> Home {
        if let Some(&home) = self.homes.get(&slot) {
            return home;
        }
        let ty = self.program.slots[slot];
        let home = match ty.len <= MAX_FRAME_LEN {
            true => Home::Elements { start: self.reserve(Memory::room(ty.size())), size: ty.size() },
            false => Home::Handle(self.reserve(size_of::<u64>())),
        };
        if matches!(home, Home::Handle(_)) && ty.size() <= MAX_KEPT_SIZE && self.kept_bytes < MAX_KEPT_BYTES {
            self.kept.insert(slot);
            self.kept_bytes += ty.size();
        }
        self.homes.insert(slot, home);
        home
    }

    pub(super) fn reserve(&mut self, size: usize) -> usize {
        let start = self.frame_size;
        self.frame_size += size.next_multiple_of(size_of::<u64>());
        start
    }
}
