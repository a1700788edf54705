//! The flow of data through a program, op by op, with each op assigned to its launch.

use std::collections::{BTreeMap, BTreeSet};

use excubecl_ir::{Access, Body, Fused, Instruction, Kernel, Op, Program, Slot, Step, variant_name};

use crate::file::Port;

#[derive(Clone, Debug, Default)]
pub struct Drawing {
    /// Each label, with the index among the launches of the one that it belongs to.
    pub nodes: Vec<(String, Option<usize>)>,
    /// From a node to one that reads it.
    pub edges: BTreeSet<(usize, usize)>,
}

/// The nodes that a value may have come from: several, after partial writes.
type Sources = Vec<usize>;

/// More are bundled into one node, or updates that each read the value so far would need quadratically many edges.
const MAX_SOURCES: usize = 16;

impl Drawing {
    pub(super) fn new(inputs: &[Port], outputs: &[Port], program: &Program) -> Drawing {
        let mut drawing = Drawing::default();
        let mut slots = vec![Sources::new(); program.slots.len()];
        for (&slot, Port { name, ty, .. }) in program.parameters.iter().zip(inputs) {
            slots[slot] = drawing.add(format!("{name}: {ty}"), None, &[]);
        }
        let joins = drawing.add_joins(program);
        let mut launches = 0..;
        for step in &program.steps {
            let read = |from: &[Slot]| from.iter().map(|&slot| slots[slot].clone()).collect::<Vec<_>>();
            let written: Vec<(Slot, Sources)> = match step {
                Step::Launch { kernel, inputs, outputs } => {
                    let results = drawing.add_kernel(&program.kernels[*kernel], launches.next(), &read(inputs));
                    outputs.iter().copied().zip(results).collect()
                }
                Step::Callback { callback, inputs, outputs } => {
                    let node = drawing.add(format!("callback {}", callback.name), None, &read(inputs).concat());
                    outputs.iter().map(|&slot| (slot, node.clone())).collect()
                }
                Step::Literal { to, .. } => {
                    vec![(*to, drawing.add(format!("literal {}", program.slots[*to]), None, &[]))]
                }
                Step::Assign(moves) => moves.iter().map(|moved| (moved.to, slots[moved.from].clone())).collect(),
                Step::JumpIfZero { predicate, .. } | Step::StartCount(predicate) => {
                    drawing.add("branch".into(), None, &slots[*predicate]);
                    continue;
                }
                Step::Release(_) | Step::Jump(_) | Step::CountDown(_) => continue,
            };
            for (slot, sources) in written {
                if let Some(&join) = joins.get(&slot) {
                    drawing
                        .edges
                        .extend(sources.into_iter().filter(|&source| source != join).map(|source| (source, join)));
                    slots[slot] = vec![join];
                } else {
                    slots[slot].extend(sources);
                    if slots[slot].len() > MAX_SOURCES {
                        slots[slot] = drawing.add(format!("parts {}", program.slots[slot]), None, &slots[slot]);
                    }
                }
            }
        }
        for (&slot, Port { name, ty, .. }) in program.results.iter().zip(outputs) {
            drawing.add(format!("output {name}: {ty}"), None, &slots[slot]);
        }
        drawing
    }

    fn add(&mut self, label: String, launch: Option<usize>, sources: &[usize]) -> Sources {
        let node = self.nodes.len();
        self.nodes.push((label, launch));
        self.edges.extend(sources.iter().map(|&source| (source, node)));
        vec![node]
    }

    /// A node for each slot where paths meet: a loop's state, or a branch's result.
    fn add_joins(&mut self, program: &Program) -> BTreeMap<Slot, usize> {
        let (mut assigned, mut joins) = (BTreeSet::new(), BTreeMap::new());
        for step in &program.steps {
            let Step::Assign(moves) = step else { continue };
            for slot in moves.iter().map(|moved| moved.to).filter(|&slot| !assigned.insert(slot)) {
                joins.entry(slot).or_insert_with(|| self.add(format!("join {}", program.slots[slot]), None, &[])[0]);
            }
        }
        joins
    }

    /// Gives the sources of each output.
    fn add_kernel(&mut self, kernel: &Kernel, launch: Option<usize>, inputs: &[Sources]) -> Vec<Sources> {
        let (fused, product) = match &kernel.body {
            Body::Fused(fused) => (fused, vec![]),
            Body::Product(product) | Body::QuantizedProduct(product, _) => {
                (&product.epilogue, self.add(kernel.kind(), launch, &inputs[..2].concat()))
            }
            Body::BiasedAttention(_) | Body::Attention(_) | Body::Routine(_) => {
                return vec![self.add(kernel.kind(), launch, &inputs.concat()); kernel.outputs.len()];
            }
        };
        let first = self.nodes.len() - product.len();
        let registers = self.add_instructions(fused, launch, inputs, &product);
        let mut outputs = vec![Sources::new(); kernel.outputs.len()];
        for store in &fused.stores {
            let sources = [registers[store.value].clone(), indices(&store.access, inputs)].concat();
            let is_computed_here = !sources.is_empty() && sources.iter().all(|&node| node >= first);
            let label = if sources.is_empty() { "fill" } else { "copy" };
            outputs[store.access.operand].extend(if is_computed_here {
                sources
            } else {
                self.add(label.into(), launch, &sources)
            });
        }
        outputs
    }

    /// Gives the sources of each register. Constants and plain loads get no node.
    fn add_instructions(
        &mut self,
        fused: &Fused,
        launch: Option<usize>,
        inputs: &[Sources],
        product: &Sources,
    ) -> Vec<Sources> {
        let mut registers: Vec<Sources> = Vec::with_capacity(fused.instructions.len());
        for (instruction, lane) in &fused.instructions {
            let mut sources: Sources = instruction.operands().flat_map(|operand| registers[operand].clone()).collect();
            let label = match instruction {
                Instruction::Constant(_) | Instruction::Decode(..) => None,
                Instruction::Product => {
                    sources.extend(product);
                    None
                }
                Instruction::Load(access) => {
                    sources = [inputs[access.operand].clone(), indices(access, inputs)].concat();
                    (!access.lookups.is_empty()).then(|| "gather".into())
                }
                Instruction::Position(_) => Some(Op::Iota.name()),
                Instruction::Unary(op, _) => Some(Op::Unary(*op).name()),
                Instruction::Binary(op, ..) => Some(Op::Binary(*op).name()),
                Instruction::Compare(op, ..) => Some(Op::Compare(*op).name()),
                Instruction::Select(..) => Some(Op::Select.name()),
                Instruction::Reduce(op, _) => Some(format!("reduce_{}", variant_name(op))),
                Instruction::Bitcast(_) => Some(Op::Bitcast.name()),
                Instruction::Convert(_) => Some(format!("to {}", lane.dtype())),
                Instruction::Encode(dtype, _) => Some(format!("to {dtype}")),
            };
            registers.push(label.map_or(sources.clone(), |label| self.add(label, launch, &sources)));
        }
        registers
    }
}

fn indices(access: &Access, inputs: &[Sources]) -> Sources {
    access.lookups.iter().flat_map(|lookup| inputs[lookup.input].clone()).collect()
}
