//! Records a kernel of one chunk as the steps of a machine that is set up once.
//!
//! Places do not move from run to run, unless an offset shifts them. So a load that is read where it lies leaves
//! nothing to record, and a copy is arranged beforehand.

use excubecl_host::{Input, OutOfMemory, Output};

use super::Tape;
use super::unroll::{Memory, shifted};
use crate::chain::{Place, TILE_BYTES};
use crate::execute::access::Transfer;
use crate::execute::machine::Machine;
use crate::plan::node::{Id, Op};
use crate::plan::{Plan, Step};

impl<'a> Tape<'a> {
    /// # Safety
    /// As for [`Tape::kernel`].
    pub(super) unsafe fn replay(
        &mut self,
        plan: &'a Plan,
        inputs: &[Input<'a>],
        outputs: &[Output<'a>],
        product: *const u8,
    ) -> Result<(), OutOfMemory> {
        let (scratch, level) = (self.reserve(plan.scratch.size)?, self.level);
        // SAFETY: the tape keeps the operands' lists, the scratch memory and the machine, in that order. The steps
        // are recorded in the plan's order, so the reasons at the head of the machine's file hold.
        unsafe {
            let (inputs, outputs) = (&*self.keep(inputs.to_vec()), &*self.keep(outputs.to_vec()));
            let machine = &mut *self.keep(Machine::new(plan, level, inputs, outputs, scratch));
            machine.measure();
            let size = plan.product_size();
            let start =
                Place { start: product.cast_mut(), row_stride: (machine.columns * size) as isize, column_mask: !0 };
            machine.product = (start, product.wrapping_add(machine.rows * machine.columns * size + TILE_BYTES));
            let machine = &*machine;

            // With every offset at 0, the machine gives the addresses that the offsets will shift.
            let cells = scratch.add(plan.scratch.words).cast::<u64>();
            cells.write_bytes(0, plan.uniform_count);
            let uniform = &plan.nodes[..plan.uniform_count];
            let addresses = self.unroll(plan, uniform, Memory { inputs, outputs, product, cells });
            for (id, address) in addresses.into_iter().enumerate() {
                (*machine.place_address(id)).start = address.cast_mut();
            }
            plan.steps.iter().try_for_each(|step| self.step(machine, step))
        }
    }

    unsafe fn step(&mut self, machine: &'a Machine<'a>, step: &'a Step) -> Result<(), OutOfMemory> {
        let plan = machine.plan;
        // SAFETY: the caller's promise.
        unsafe {
            let id = match *step {
                Step::Node(id) => id,
                Step::Chain(ref chain, domain) => {
                    for &id in &chain.results {
                        let (start, size) = (machine.claim(id).start, plan.nodes[id].size);
                        if let Some(offset) = offset(machine, id).filter(|_| start != machine.slot(id)) {
                            let place = machine.place_address(id);
                            self.call(move || (*place).start = shifted(start, offset, size).cast_mut());
                        }
                    }
                    machine.pass(chain, domain, &[]).record(self);
                    return Ok(());
                }
            };
            let (node, home) = (&plan.nodes[id], &plan.homes[id]);
            match node.op {
                Op::Load(ref view) => {
                    let is_shifted = !node.operands.is_empty();
                    if is_shifted || !machine.load_in_place(id, view) {
                        let transfer = machine.transfer_in(id, view);
                        if is_shifted || !machine.inputs[view.operand].is_fixed {
                            self.transfer(transfer, node.size, [offset(machine, id), None]);
                        } else {
                            transfer.run();
                            self.make_lasting(machine, id)?;
                        }
                    }
                }
                Op::Position(_) => {
                    machine.node(id);
                    self.make_lasting(machine, id)?;
                }
                Op::Store(ref view) => match node.operands[0] {
                    value if plan.homes[value].is_moved => {
                        let offsets = [value, id].map(|id| offset(machine, id));
                        self.transfer(machine.transfer_out(id, view), node.size, offsets)
                    }
                    value if !home.is_fed || !plan.nodes[value].op.is_chained() => {
                        self.call(move || machine.store(id, view))
                    }
                    _ if machine.place(id).start == machine.slot(id) => {
                        self.transfer(machine.transfer_out(id, view), node.size, [None, offset(machine, id)])
                    }
                    _ => {}
                },
                Op::Product if machine.product_in_place(id) => {}
                Op::Expand => self.transfer(machine.expansion(id), node.size, [None; 2]),
                _ => {
                    // An expansion that follows needs to know the place.
                    machine.claim(home.owner);
                    self.call(move || machine.node(id))
                }
            }
        }
        Ok(())
    }

    /// Moves a value that never changes out of its slot, which other values use too.
    unsafe fn make_lasting(&mut self, machine: &Machine, id: Id) -> Result<(), OutOfMemory> {
        let node = &machine.plan.nodes[id];
        let (rows, columns) = machine.size(node.domain);
        let bytes = rows * columns * node.size;
        let lasting = self.reserve(bytes + TILE_BYTES)?;
        // SAFETY: both hold a chunk, and there is a place for each node.
        unsafe {
            lasting.copy_from_nonoverlapping(machine.slot(id), bytes);
            (*machine.place_address(id)).start = lasting;
        }
        Ok(())
    }

    /// The offsets shift its source and its target.
    fn transfer(&mut self, transfer: Transfer, size: usize, offsets: [Option<(*const u8, usize)>; 2]) {
        let Transfer { copier, from, to } = transfer;
        // SAFETY: an offset is a uniform value of this tape.
        let shift =
            move |start, side: usize| offsets[side].map_or(start, |offset| unsafe { shifted(start, offset, size) });
        let ends = move || (shift(from, 0), shift(to, 1).cast_mut());
        match copier.run_bytes() {
            Some(bytes) => self.copy_run(bytes, ends),
            None => self.call(move || {
                let (from, to) = ends();
                // SAFETY: offsets are clamped, so verification bounds both boxes.
                unsafe { copier.copy(from, to) }
            }),
        }
    }
}

/// The address and size of the uniform offset that shifts a load or a store.
fn offset(machine: &Machine, id: Id) -> Option<(*const u8, usize)> {
    let nodes = &machine.plan.nodes;
    let &offset = match nodes[id].op {
        Op::Load(_) => nodes[id].operands.first(),
        Op::Store(_) => nodes[id].operands.get(1),
        _ => None,
    }?;
    Some((machine.place(offset).start.cast_const(), nodes[offset].size))
}
