//! Text forms, for `explain` and for errors. A layout prints as `[size:stride ..]+offset`.

use std::fmt::{self, Debug, Display, Formatter, Write};

use crate::{
    Access, Attention, Axis, Body, DType, Fused, Graph, Instruction, Kernel, Lane, Layout, Matrices, Op, Precision,
    Program, Role, Routine, Scalar, Step, TensorType, Type,
};

/// The variant's name in snake case. Formatting stops before its fields, which may be very long.
pub fn variant_name(value: &impl Debug) -> String {
    struct Name(String);

    impl Write for Name {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            for letter in text.chars() {
                if !letter.is_ascii_alphanumeric() {
                    return Err(fmt::Error);
                }
                if letter.is_ascii_uppercase() && !self.0.is_empty() {
                    self.0.push('_');
                }
                self.0.push(letter.to_ascii_lowercase());
            }
            Ok(())
        }
    }

    let mut name = Name(String::new());
    let _reached_fields = write!(name, "{value:?}");
    name.0
}

fn list<T: Display>(prefix: &str, items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| format!("{prefix}{item}")).collect::<Vec<_>>().join(", ")
}

fn number(scalar: Scalar, lane: Lane) -> String {
    match lane {
        Lane::F32 => format!("{:?}", scalar.to_float(lane) as f32),
        Lane::F64 => format!("{:?}", scalar.to_float(lane)),
        _ => scalar.to_integer(lane).to_string(),
    }
}

impl Routine {
    pub fn name(&self) -> String {
        match self {
            Routine::Decompose(decomposition, _) => variant_name(decomposition),
            _ => variant_name(self),
        }
    }
}

impl Op {
    pub fn name(&self) -> String {
        match self {
            Op::Unary(op) => variant_name(op),
            Op::Binary(op) => variant_name(op),
            Op::Compare(op) => variant_name(op),
            Op::Reduce(op, _) => format!("reduce_{}", variant_name(op)),
            Op::Routine(routine) => routine.name(),
            _ => variant_name(self),
        }
    }
}

impl Kernel {
    /// Such as `matmul(f32[6], f32[3]) -> f32[2]`.
    pub fn signature(&self) -> String {
        format!("{}({}) -> {}", self.kind(), list("", &self.inputs), list("", &self.outputs))
    }

    /// What sort of kernel it is, in a word.
    pub fn kind(&self) -> String {
        match &self.body {
            Body::Fused(fused) if fused.revisits_rows() => "row".into(),
            Body::Fused(fused) if fused.reduced.contains(&true) => "reduction".into(),
            Body::Fused(_) => "elementwise".into(),
            Body::Product(_) => "matmul".into(),
            Body::QuantizedProduct(_, matrix) => format!("matmul_q{}", matrix.bits),
            Body::BiasedAttention(_) | Body::Attention(_) => "attention".into(),
            Body::Routine(routine) => routine.name(),
        }
    }
}

impl Display for DType {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.len)
    }
}

impl Display for TensorType {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let element = if self.complex { format!("c{}", 2 * self.dtype.bits()) } else { self.dtype.to_string() };
        write!(f, "{element}[{}]", list("", &self.shape))
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let axes: Vec<_> = self.axes().map(|(size, stride)| format!("{size}:{stride}")).collect();
        write!(f, "[{}]", axes.join(" "))?;
        if self.offset == 0 { Ok(()) } else { write!(f, "+{}", self.offset) }
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}{}", self.operand, self.layout)?;
        self.lookups.iter().try_for_each(|at| write!(f, " + {} * in{}{}", at.axis.stride, at.input, at.layout))
    }
}

/// A mask prints as `add biases if tests else add fill`, or `else fill` if that replaces the score.
impl Display for Attention {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}, {}, {}", self.query, self.key, self.value)?;
        for mask in &self.masks {
            if mask.biases.is_empty() { write!(f, "; keep") } else { write!(f, "; add {}", list("", &mask.biases)) }?;
            if !mask.tests.is_empty() {
                let tests = mask.tests.iter().map(|(test, layout)| format!("{}{layout}", variant_name(test)));
                let verb = if mask.replaces { "" } else { "add " };
                write!(f, " if {} else {verb}{}", list("", tests), number(mask.fill, Lane::F32))?;
            }
        }
        Ok(())
    }
}

impl Display for Axis {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "the middle axis of [{}, {}, {}]", self.outer, self.len, self.inner)
    }
}

impl Display for Routine {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let word = |is_so: bool, word| if is_so { word } else { "" };
        match *self {
            Routine::Scatter(ref scatter) => {
                write!(f, "{}scatter of {} slices {}", word(scatter.add, "adding "), scatter.count, scatter.slice)
            }
            Routine::Scan { reduction, axis, reverse } => {
                write!(f, "{}cumulative {} along {axis}", word(reverse, "reversed "), variant_name(&reduction))
            }
            Routine::Sort { axis, descending, keep, .. } => {
                write!(f, "{}sort along {axis}, keeping {keep}", word(descending, "descending "))
            }
            Routine::Fft { rows, len, inverse } | Routine::RealFft { rows, len, inverse } => {
                write!(f, "{}{} of {rows} rows of {len}", word(inverse, "inverse "), self.name())
            }
            Routine::Decompose(_, Matrices { batch, rows, columns, complex }) => {
                write!(f, "{} of {}[{batch}, {rows}, {columns}]", self.name(), word(complex, "complex "))
            }
            Routine::Quantize(matrix) => write!(f, "quantising to {} bits", matrix.bits),
        }
    }
}

fn write_graph(f: &mut Formatter, graph: &Graph, indent: usize) -> fmt::Result {
    for (value, node) in graph.nodes.iter().enumerate() {
        let detail = match &node.op {
            Op::Parameter(index) | Op::Result(index) => index.to_string(),
            Op::Constant(scalar) => number(*scalar, node.ty.dtype.lane()),
            Op::View(layout) | Op::Reduce(_, layout) => layout.to_string(),
            Op::Gather(gather) => gather.layout.to_string(),
            Op::Place(place) => place.layout.to_string(),
            Op::Assemble(layouts) => list("", layouts),
            Op::Contract(op) => format!("{} x {} -> {}", op.lhs, op.rhs, op.out),
            Op::Attention(attention) => attention.to_string(),
            Op::Dequantize(matrix) => format!("{} bits", matrix.bits),
            Op::While(op) if op.is_counted => "counted".into(),
            Op::Callback(callback) => format!("{:?}", callback.name),
            _ => String::new(),
        };
        let ty = if node.ty == Type::TUPLE { String::new() } else { format!(": {}", node.ty) };
        let mut words = vec![node.op.name(), list("%", &node.operands), detail];
        words.retain(|word| !word.is_empty());
        writeln!(f, "{:indent$}%{value}{ty} = {}", "", words.join(" "))?;
        node.op.subgraphs().try_for_each(|subgraph| write_graph(f, subgraph, indent + 4))?;
    }
    writeln!(f, "{:indent$}return {}", "", list("%", &graph.results))
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write_graph(f, self, 0)
    }
}

impl Display for Fused {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let axes = self.shape.iter().zip(&self.reduced);
        let axes = axes.map(|(size, &reduced)| if reduced { format!("reduce {size}") } else { size.to_string() });
        writeln!(f, "  for [{}]", list("", axes))?;
        for (register, (instruction, lane)) in self.instructions.iter().enumerate() {
            let head = match instruction {
                Instruction::Constant(scalar) => number(*scalar, *lane),
                Instruction::Load(access) => format!("in{access}"),
                Instruction::Position(layout) => format!("position{layout}"),
                Instruction::Unary(op, _) => variant_name(op),
                Instruction::Binary(op, ..) => variant_name(op),
                Instruction::Compare(op, ..) => variant_name(op),
                Instruction::Reduce(op, _) => format!("reduce_{}", variant_name(op)),
                Instruction::Encode(dtype, _) | Instruction::Decode(dtype, _) => {
                    format!("{}_{dtype}", variant_name(instruction))
                }
                _ => variant_name(instruction),
            };
            let line = format!("r{register}: {} = {head} {}", lane.dtype(), list("r", instruction.operands()));
            writeln!(f, "    {}", line.trim_end())?;
        }
        self.stores.iter().try_for_each(|store| writeln!(f, "    out{} = r{}", store.access, store.value))
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{}", self.signature())?;
        match &self.body {
            Body::Fused(fused) => write!(f, "{fused}"),
            Body::Product(product) | Body::QuantizedProduct(product, _) => {
                let sizes = [Role::Batch, Role::Row, Role::Column, Role::Depth].map(|role| product.size(role));
                writeln!(f, "  {sizes:?}: in0{} x in1{}", product.lhs, product.rhs)?;
                write!(f, "{}", product.epilogue)
            }
            Body::BiasedAttention(attention) => writeln!(f, "  {}", attention.upgraded()),
            Body::Attention(attention) => writeln!(f, "  {attention}"),
            Body::Routine(routine) => writeln!(f, "  {routine}"),
        }
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Step::Literal { literal, to } => write!(f, "${to} = literal {literal}"),
            Step::Launch { kernel, inputs, outputs } => {
                write!(f, "{} = kernel {kernel}({})", list("$", outputs), list("$", inputs))
            }
            Step::Assign(moves) => {
                let from = moves.iter().map(|at| format!("{} ${}", if at.keep { "share" } else { "move" }, at.from));
                write!(f, "{} = {}", list("$", moves.iter().map(|at| at.to)), list("", from))
            }
            Step::Release(slots) => write!(f, "release {}", list("$", slots)),
            Step::StartCount(trips) => write!(f, "count ${trips}"),
            Step::CountDown(to) => write!(f, "count down, or go to {to}"),
            Step::Jump(to) => write!(f, "go to {to}"),
            Step::JumpIfZero { predicate, to } => write!(f, "unless ${predicate}, go to {to}"),
            Step::Callback { callback, inputs, outputs } => {
                write!(f, "({}) = call {:?}({})", list("$", outputs), callback.name, list("$", inputs))
            }
        }
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if self.precision != Precision::Exact {
            writeln!(f, "allow {}", variant_name(&self.precision))?;
        }
        writeln!(f, "take {}", list("$", &self.parameters))?;
        self.steps.iter().enumerate().try_for_each(|(index, step)| writeln!(f, "{index:4}: {step}"))?;
        writeln!(f, "return {}", list("$", &self.results))
    }
}
