//! One launch, in the form that every device reads.
//!
//! No operand is empty, and no output is also an input. A kernel may write only part of an output, and
//! must leave the rest as it was.

use serde::{Deserialize, Serialize};

use crate::{
    Attention, BiasedAttention, Binary, Compare, DType, Dims, DynamicAxis, Lane, Layout, Quantized, Reduction, Role,
    Routine, Scalar, Type, Unary,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kernel {
    pub inputs: Vec<Type>,
    pub outputs: Vec<Type>,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Body {
    Fused(Fused),
    Product(Box<Product>),
    BiasedAttention(Box<BiasedAttention>),
    Routine(Routine),
    Attention(Box<Attention>),
    /// Input 1 holds the matrix's words, and `rhs` is a layout of what they decode to.
    QuantizedProduct(Box<Product>, Quantized),
}

/// The index of an instruction in its kernel, standing for its result.
pub type Register = usize;

/// Straight-line code that runs for every index of `shape`. Every layout in it has that shape.
///
/// A *row* is the set of indices that differ only on the reduced axes. A reduction's result may feed work
/// on the row's elements, and further reductions, only if the reduced axes come last and a row has at
/// most [`crate::Target::max_row_len`] elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fused {
    /// No axis has size 1, so a single element has no axes.
    pub shape: Dims,
    /// For each axis, whether reductions run along it.
    pub reduced: Vec<bool>,
    /// Each with the lane of its result.
    pub instructions: Vec<(Instruction, Lane)>,
    pub stores: Vec<Store>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Instruction {
    Constant(Scalar),
    /// Reads an input, and widens the element to its lane.
    Load(Access),
    /// The layout's position, as u32 or u64.
    Position(Layout),
    /// In an epilogue, this element of the product.
    Product,
    Unary(Unary, Register),
    Binary(Binary, Register, Register),
    /// Gives u32.
    Compare(Compare, Register, Register),
    /// The second where the first, a u32, is not 0, else the third.
    Select(Register, Register, Register),
    /// To another lane, as Rust's `as` does.
    Convert(Register),
    /// To another lane of the same width.
    Bitcast(Register),
    /// [`DType::encode`], from f32 to u32, for a narrow float type.
    Encode(DType, Register),
    /// [`DType::decode`], from u32 to f32, for a narrow float type.
    Decode(DType, Register),
    /// Over the row.
    Reduce(Reduction, Register),
}

/// An element of an input or output: at the layout's position, moved on by each lookup.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Access {
    pub operand: usize,
    pub layout: Layout,
    pub lookups: Vec<Lookup>,
}

/// Adds `axis.stride * clamp(inputs[input][layout(i)], 0, axis.limit)`. The input is of any integer type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lookup {
    pub input: usize,
    pub layout: Layout,
    pub axis: DynamicAxis,
}

/// Narrows a value of the output's lane and writes it. A float rounds; an integer already fits.
///
/// Its lookups are uniform. It writes once per row if its strides on the reduced axes are 0, and otherwise
/// once per element.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Store {
    pub value: Register,
    pub access: Access,
}

/// How often a value changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Uniform,
    /// Only in a kernel with reduced axes.
    Row,
    Element,
}

/// A batch of matrix products of inputs 0 and 1, with elementwise work on the result.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Product {
    /// Both have the shape `[batch.., rows.., columns.., depth..]`. `lhs` has stride 0 on the columns, and
    /// `rhs` on the rows. Their elements, of any type, are cast to `lane`.
    pub lhs: Layout,
    pub rhs: Layout,
    /// How many batch, row and column axes there are. A role with no axis has size 1.
    pub ranks: [usize; 3],
    /// f32 or f64, or a 32-bit integer type, which both inputs have unless both fit s16.
    pub lane: Lane,
    /// Has no reduced axes. Its `i`th index is the `i`th of `[batch.., rows.., columns..]`, though it may
    /// divide them into other axes.
    pub epilogue: Fused,
}

impl Product {
    pub fn axes(&self, role: Role) -> std::ops::Range<usize> {
        let start = self.ranks.iter().take(role as usize).sum();
        start..self.ranks.get(role as usize).map_or(self.lhs.rank(), |rank| start + rank)
    }

    pub fn size(&self, role: Role) -> usize {
        self.lhs.shape[self.axes(role)].iter().product()
    }
}

impl Instruction {
    pub fn operands(&self) -> impl Iterator<Item = Register> + use<> {
        use Instruction::*;
        let (registers, count) = match *self {
            Constant(_) | Load(_) | Position(_) | Product => ([0; 3], 0),
            Unary(_, a) | Convert(a) | Bitcast(a) | Encode(_, a) | Decode(_, a) | Reduce(_, a) => ([a; 3], 1),
            Binary(_, a, b) | Compare(_, a, b) => ([a, b, b], 2),
            Select(a, b, c) => ([a, b, c], 3),
        };
        registers.into_iter().take(count)
    }
}

impl Access {
    /// Its own layout, then those of its lookups.
    pub fn layouts(&self) -> impl Iterator<Item = &Layout> {
        std::iter::once(&self.layout).chain(self.lookups.iter().map(|lookup| &lookup.layout))
    }
}

impl Fused {
    /// How many indices it runs for.
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.instructions.iter().filter_map(|(instruction, _)| match instruction {
            Instruction::Load(access) => Some(access),
            _ => None,
        })
    }

    /// Those of its accesses, their lookups and its positions.
    pub fn layouts_mut(&mut self) -> Vec<&mut Layout> {
        let mut layouts = Vec::new();
        let mut accesses: Vec<_> = self.stores.iter_mut().map(|store| &mut store.access).collect();
        for (instruction, _) in &mut self.instructions {
            match instruction {
                Instruction::Load(access) => accesses.push(access),
                Instruction::Position(layout) => layouts.push(layout),
                _ => {}
            }
        }
        for Access { layout, lookups, .. } in accesses {
            layouts.push(layout);
            layouts.extend(lookups.iter_mut().map(|lookup| &mut lookup.layout));
        }
        layouts
    }

    pub fn row_len(&self) -> usize {
        self.shape.iter().zip(&self.reduced).filter(|&(_, &reduced)| reduced).map(|(size, _)| size).product()
    }

    pub fn layout_level(&self, layout: &Layout) -> Level {
        let moves_in_row = layout.strides.iter().zip(&self.reduced).any(|(&stride, &reduced)| reduced && stride != 0);
        match layout.is_uniform() {
            true => Level::Uniform,
            false if moves_in_row || !self.reduced.contains(&true) => Level::Element,
            false => Level::Row,
        }
    }

    /// The level of each register.
    pub fn levels(&self) -> Vec<Level> {
        let mut levels: Vec<Level> = Vec::with_capacity(self.instructions.len());
        for (instruction, _) in &self.instructions {
            let level = match instruction {
                Instruction::Load(access) => access.layouts().map(|layout| self.layout_level(layout)).max(),
                Instruction::Position(layout) => Some(self.layout_level(layout)),
                Instruction::Product => Some(Level::Element),
                Instruction::Reduce(..) => Some(Level::Row),
                _ => instruction.operands().map(|register| levels[register]).max(),
            };
            levels.push(level.unwrap_or(Level::Uniform));
        }
        levels
    }

    /// Whether the store writes once per row.
    pub fn stores_per_row(&self, store: &Store) -> bool {
        self.reduced.contains(&true) && self.layout_level(&store.access.layout) != Level::Element
    }

    /// Whether a reduction's result feeds work on the row's elements, or another reduction.
    pub fn revisits_rows(&self) -> bool {
        let levels = self.levels();
        let mut follows_reduction: Vec<bool> = Vec::with_capacity(levels.len());
        for ((instruction, _), level) in self.instructions.iter().zip(levels) {
            let follows = instruction.operands().any(|register| follows_reduction[register]);
            let reduces = matches!(instruction, Instruction::Reduce(..));
            if follows && (reduces || level == Level::Element) {
                return true;
            }
            follows_reduction.push(follows || reduces);
        }
        self.stores.iter().any(|store| follows_reduction[store.value] && !self.stores_per_row(store))
    }
}

impl Kernel {
    /// Its straight-line code, if it has any.
    pub fn fused(&self) -> Option<&Fused> {
        match &self.body {
            Body::Fused(fused) => Some(fused),
            Body::Product(product) | Body::QuantizedProduct(product, _) => Some(&product.epilogue),
            Body::BiasedAttention(_) | Body::Attention(_) | Body::Routine(_) => None,
        }
    }
}
