//! Records a kernel of a few elements as one scalar op for each node and index.
//!
//! A value is only an address here, so loads, views and broadcasts cost nothing when the tape runs.

use excubecl_host::{Input, Output};
use excubecl_ir::Layout;
use smallvec::SmallVec;

use super::Tape;
use crate::execute::uniform::{read, write};
use crate::plan::Plan;
use crate::plan::node::{Id, Node, Op, View};

pub struct Memory<'m> {
    pub inputs: &'m [Input<'m>],
    pub outputs: &'m [Output<'m>],
    pub product: *const u8,
    /// A word for each node, and as many again for each further index of the nodes that vary.
    pub cells: *mut u64,
}

impl<'a> Tape<'a> {
    /// `nodes` are all the plan's, or its uniform ones. Gives where each is at the first index.
    pub(super) fn unroll(&mut self, plan: &'a Plan, nodes: &'a [Node], memory: Memory) -> Vec<*const u8> {
        let space = &plan.space;
        let count = if nodes.len() > plan.uniform_count { space.shape.iter().product() } else { 1 };
        let position = |view: &View, index: usize| {
            Layout { shape: space.shape.clone(), strides: view.strides.clone(), offset: view.offset }.position(index)
        };
        let target = |view: &View, index, size| {
            memory.outputs[view.operand].as_ptr().wrapping_add(position(view, index).wrapping_mul(size))
        };
        let mut first_stores: Vec<Option<&View>> = vec![None; nodes.len()];
        for node in nodes.iter().rev() {
            if let (Op::Store(view), &[value]) = (&node.op, &node.operands[..])
                && nodes[value].domain == node.domain
            {
                first_stores[value] = Some(view);
            }
        }

        let mut addresses: Vec<*const u8> = vec![std::ptr::null(); nodes.len() * count];
        for (id, node) in nodes.iter().enumerate() {
            let (varying, size) = (space.axes(node.domain), node.size);
            // Maps each index to the first that has the same value.
            let mut firsts = Layout::contiguous(&space.shape);
            (0..firsts.rank()).filter(|axis| !varying.contains(axis)).for_each(|axis| firsts.strides[axis] = 0);
            for index in 0..count {
                let at = |id: Id, index: usize| addresses[index * nodes.len() + id];
                let operands: SmallVec<[_; 3]> =
                    node.operands.iter().map(|&id| (at(id, index), nodes[id].size)).collect();
                let cell = memory.cells.wrapping_add(index * nodes.len() + id).cast::<u8>();
                let result = first_stores[id].map_or(cell, |view| target(view, index, size));
                let constant = |word| {
                    // SAFETY: the cell is this value's own.
                    unsafe { write(cell, size, word) };
                    cell.cast_const()
                };
                addresses[index * nodes.len() + id] = match node.op {
                    _ if firsts.position(index) < index => at(id, firsts.position(index)),
                    Op::Constant(word) => constant(word),
                    Op::Position(ref view) => constant(position(view, index) as u64),
                    Op::Expand => operands[0].0,
                    Op::Product => memory.product.wrapping_add(index * size),
                    Op::Load(ref view) | Op::Gather(ref view) => {
                        let start = memory.inputs[view.operand].as_ptr();
                        let start = start.wrapping_add(position(view, index).wrapping_mul(size));
                        operands.first().map_or(start, |&offset| {
                            // SAFETY: the offset is clamped, so verification bounds it.
                            self.call(move || unsafe { write(result, size, read(shifted(start, offset, size), size)) });
                            result
                        })
                    }
                    Op::Store(ref view) => {
                        let (value, start) = (operands[0].0, target(view, index, size));
                        match operands.get(1) {
                            // SAFETY: as for a load.
                            Some(&offset) => self.call(move || unsafe {
                                write(shifted(start, offset, size).cast_mut(), size, read(value, size))
                            }),
                            None if value != start => self.copy_element(size, value, start),
                            None => {}
                        }
                        start
                    }
                    Op::Reduce(op, lane) => {
                        let row = (index..count).filter(|&other| firsts.position(other) == index);
                        let total = row.map(|other| at(node.operands[0], other)).reduce(|total, term| {
                            self.binary(op.binary(), lane, [total, term], result);
                            result
                        });
                        total.expect("a row has its first index")
                    }
                    _ => {
                        self.scalar(node, &operands, result);
                        result
                    }
                };
            }
        }
        addresses.truncate(nodes.len());
        addresses
    }
}

/// `start`, moved on by as many elements of `size` bytes as the offset now holds.
#[inline(always)]
pub unsafe fn shifted(start: *const u8, (offset, offset_size): (*const u8, usize), size: usize) -> *const u8 {
    // SAFETY: the caller vouches for the offset's address.
    start.wrapping_add(unsafe { read(offset, offset_size) } as usize * size)
}
