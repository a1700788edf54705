//! Cooperative matrices, which CubeCL's WGSL compiler lacks, as WGSL functions that recorded code can call.
//!
//! Two panels of f16 lie in shared memory. Each of four subgroups multiplies them for a quarter of a tile, whose f32
//! sums it keeps from call to call. No function waits for another thread: the barriers are the caller's.

/// The rows and columns of a tile.
pub const TILE: usize = 64;
/// How much of the summed dimension a panel holds.
pub const STEP: usize = 32;
pub const SUBGROUPS: usize = 4;
/// The rows of a tile that shared memory holds at a time.
pub const STORED_ROWS: usize = TILE / 2;
/// Rows are 16 bytes apart, which keeps them aligned and puts them in different banks.
pub const STORED_STRIDE: usize = TILE + 4;

const QUARTER: usize = TILE / 2;
const PANEL_LEN: usize = TILE * (STEP + 8);

/// Operands and results are words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// Of a place and four f32, which it writes there as f16.
    Fill,
    /// Sets the sums to zero.
    Clear,
    /// Of a subgroup. Adds the product of these panels to the sums.
    Multiply([Panel; 2]),
    /// Of a subgroup. Writes the sums to shared memory, over those of the tile's other rows.
    Store,
    /// Of a place among the stored rows. Gives the f32 there.
    Stored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Panel {
    /// 0 for the rows' operand, and 1 for the columns'.
    pub side: usize,
    /// Whether neighbours along the summed dimension are neighbours here.
    pub along_depth: bool,
}

impl Panel {
    pub fn start(self) -> usize {
        self.side * PANEL_LEN
    }

    /// Along the rows or columns, and along the summed dimension.
    pub fn strides(self) -> [usize; 2] {
        if self.along_depth { [STEP + 8, 1] } else { [1, TILE + 8] }
    }

    /// The matrix that starts so far into the subgroup's rows or columns, at `depth`.
    fn load(self, size: usize, outer: usize) -> String {
        let ([outer_stride, depth_stride], (role, share)) = (self.strides(), [("A", "/"), ("B", "%")][self.side]);
        let load = if self.along_depth == (self.side == 0) { "coopLoadT" } else { "coopLoad" };
        let first = self.start() + outer * outer_stride;
        let place = format!("subgroup {share} 2u * {}u + depth * {depth_stride}u + {first}u", QUARTER * outer_stride);
        let stride = outer_stride.max(depth_stride);
        format!("{load}<coop_mat{size}x{size}<f16, {role}>>(&matrix_panels[{place}], {stride}u)")
    }
}

impl Function {
    pub fn name(self) -> String {
        match self {
            Function::Fill => "matrix_fill".into(),
            Function::Clear => "matrix_clear".into(),
            Function::Multiply(panels) => {
                let [lhs, rhs] = panels.map(|panel| if panel.along_depth { "depth" } else { "outer" });
                format!("matrix_multiply_{lhs}_{rhs}")
            }
            Function::Store => "matrix_store".into(),
            Function::Stored => "matrix_stored".into(),
        }
    }

    fn definition(self, size: usize) -> String {
        let (parameters, statements, result): (_, Vec<String>, _) = match self {
            Function::Fill => {
                let write = |at| format!("matrix_panels[place + {at}u] = f16(bitcast<f32>(x{at}));");
                ("place: u32, x0: u32, x1: u32, x2: u32, x3: u32", (0..4).map(write).collect(), "0u")
            }
            Function::Clear => {
                let clear = |[row, column]: [usize; 2]| format!("sums_{row}_{column} = Sums();");
                ("", corners(size).map(clear).collect(), "0u")
            }
            Function::Multiply(panels) => ("subgroup: u32", multiply(panels, size), "0u"),
            Function::Store => {
                let store = |[row, column]: [usize; 2]| {
                    let place = format!("subgroup % 2u * {QUARTER}u + {}u", row * STORED_STRIDE + column);
                    format!("coopStoreT(sums_{row}_{column}, &matrix_rows[{place}], {STORED_STRIDE}u);")
                };
                ("subgroup: u32", corners(size).map(store).collect(), "0u")
            }
            Function::Stored => ("place: u32", Vec::new(), "bitcast<u32>(matrix_rows[place])"),
        };
        format!("fn {}({parameters}) -> u32 {{\n{}\nreturn {result};\n}}\n", self.name(), statements.join("\n"))
    }
}

/// What a shader that calls these functions starts with, for matrices of so many rows and columns.
pub fn declarations(size: usize, functions: &[Function]) -> String {
    let mut wgsl = format!(
        "enable f16;\n\
         enable wgpu_cooperative_matrix;\n\
         alias Sums = coop_mat{size}x{size}<f32, C>;\n\
         var<workgroup> matrix_panels: array<f16, {}>;\n\
         var<workgroup> matrix_rows: array<f32, {}>;\n",
        2 * PANEL_LEN,
        STORED_ROWS * STORED_STRIDE
    );
    wgsl.extend(corners(size).map(|[row, column]| format!("var<private> sums_{row}_{column}: Sums;\n")));
    wgsl.extend(functions.iter().map(|function| function.definition(size)));
    wgsl
}

/// The first row and column of each matrix in a quarter.
fn corners(size: usize) -> impl Iterator<Item = [usize; 2]> {
    let starts = move || (0..QUARTER).step_by(size);
    starts().flat_map(move |row| starts().map(move |column| [row, column]))
}

fn multiply([lhs, rhs]: [Panel; 2], size: usize) -> Vec<String> {
    let mut statements = vec![format!("for (var depth = 0u; depth < {STEP}u; depth += {size}u) {{")];
    for outer in (0..QUARTER).step_by(size) {
        statements.push(format!("let lhs_{outer} = {};", lhs.load(size, outer)));
        statements.push(format!("let rhs_{outer} = {};", rhs.load(size, outer)));
    }
    for [row, column] in corners(size) {
        let sums = format!("sums_{row}_{column}");
        statements.push(format!("{sums} = coopMultiplyAdd(lhs_{row}, rhs_{column}, {sums});"));
    }
    statements.push("}".into());
    statements
}
