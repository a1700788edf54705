//! Rules that move work into a matrix product, or out of one that is not worth it.

use egg::Id;
use excubecl_ir::{Binary, Contraction, DType, Layout, Op, Reduction, Role, Type};

use super::widening::reads_widened_once;
use super::{Rewriter, Rule, Term, attention};
use crate::compose::{axes_where, compose_among, compose_each};

pub const RULES: &[(&str, Rule)] = &[
    ("absorb-into-dot", absorb_into_dot),
    ("slice-before-dot", slice_before_dot),
    ("sum-of-products", sum_of_products),
    ("attention", attention::attention),
    ("thin-dot-to-sum", thin_dot_to_sum),
];

fn add_contraction(rw: &mut Rewriter, contraction: Contraction, operands: &[Id], ty: Type) -> Id {
    rw.add(Op::Contract(Box::new(contraction.normalized())), operands, ty)
}

/// Reads through the operands' views and widening casts.
fn absorbed(rw: &Rewriter, contraction: &Contraction, operands: &[Id], ty: Type) -> (Contraction, [Id; 2]) {
    let mut layouts = [&contraction.lhs, &contraction.rhs, &contraction.out].map(Layout::clone);
    let mut operands = [operands[0], operands[1]];
    for (side, operand) in operands.iter_mut().enumerate() {
        loop {
            let term = rw.term(*operand);
            let reads_through = match &term.op {
                Op::View(view) => compose_among(&mut layouts, side, view).is_some(),
                Op::Cast if ty.dtype.is_float() => {
                    term.ty.dtype == ty.dtype.lane().dtype() || holds(term.ty.dtype, rw.ty(term.operands[0]).dtype)
                }
                _ => false,
            };
            if !reads_through {
                break;
            }
            *operand = term.operands[0];
        }
    }
    let [lhs, rhs, out] = layouts;
    (Contraction { lhs, rhs, out }.normalized(), operands)
}

/// Whether the first type has every value of the second. Of the floats, it knows only those of 16 bits.
fn holds(wide: DType, narrow: DType) -> bool {
    if matches!(wide, DType::BF16 | DType::F16) {
        return narrow.bits() <= 8;
    }
    let [(least, greatest), (low, high)] = [wide, narrow].map(DType::integer_range);
    !wide.is_float() && !narrow.is_float() && least <= low && high <= greatest
}

fn absorb_into_dot(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Contract(old) = &term.op else { return None };
    let (contraction, operands) = absorbed(rw, old, &term.operands, term.ty);
    (operands != term.operands[..]).then(|| add_contraction(rw, contraction, &operands, term.ty))
}

/// Computes only the part of a product that is read.
fn slice_before_dot(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::View(slice) = &term.op else { return None };
    let Term { op: Op::Contract(old), operands, ty, .. } = rw.term(term.operands[0]) else { return None };
    if term.ty.len >= ty.len || slice.distinct_len() < slice.len() {
        return None;
    }
    let [lhs, rhs, out] = [&old.lhs, &old.rhs, &old.out].map(|layout| axes_where(layout, &old.out, true));
    let kept = compose_each(&slice.reshaped_through(&out.inverse()?)?, [lhs, rhs].iter())?;
    let with_depth =
        |kept: &Layout, of| Layout::from_axes(kept.axes().chain(axes_where(of, &old.out, false).axes()), kept.offset);
    let contraction = Contraction {
        lhs: with_depth(&kept[0], &old.lhs),
        rhs: with_depth(&kept[1], &old.rhs),
        out: with_depth(&Layout::contiguous(&kept[0].shape), &old.out),
    };
    Some(add_contraction(rw, contraction, &operands.clone(), term.ty))
}

fn sum_of_products(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    /// Below this many rows or columns, a fused multiply and sum is as fast.
    const MIN_SIDE: usize = 4;
    let Op::Reduce(Reduction::Sum, out) = &term.op else { return None };
    let Term { op: Op::Binary(Binary::Multiply), operands, .. } = rw.term(term.operands[0]) else { return None };
    let whole = Layout::contiguous(&out.shape);
    let plain = Contraction { lhs: whole.clone(), rhs: whole, out: out.clone() };
    let (dtype, single) = (term.ty.dtype, Type::new(DType::F32, term.ty.len));
    let (contraction, factors) = absorbed(rw, &plain, operands, term.ty);
    let is_thin = [Role::Row, Role::Column, Role::Depth].iter().any(|&role| contraction.size(role) < MIN_SIDE);
    if is_thin && !(dtype.is_float() && weighs_stored_rows(rw, &contraction, factors)) {
        return None;
    }
    if dtype.is_float() {
        return Some(add_contraction(rw, contraction, &factors, term.ty));
    }
    // Floats are quicker where they are exact, and read narrow operands as they are stored.
    let (narrow, narrow_factors) = absorbed(rw, &contraction, &factors, single);
    let (stored, lane) = (narrow_factors.map(|factor| rw.ty(factor).dtype), dtype.lane().dtype());
    let sums = if is_exact_in_f32(stored, narrow.size(Role::Depth)) {
        let sums = add_contraction(rw, narrow, &narrow_factors, single);
        cast(rw, sums, DType::S32)
    } else if lane.size() != 4 {
        return None;
    } else if stored.into_iter().all(DType::fits_s16) {
        add_contraction(rw, narrow, &narrow_factors, Type::new(lane, term.ty.len))
    } else {
        let factors = factors.map(|factor| cast(rw, factor, lane));
        add_contraction(rw, contraction, &factors, Type::new(lane, term.ty.len))
    };
    Some(cast(rw, sums, dtype))
}

/// Whether it is a weighted sum of long rows that are in memory anyway, which a product streams through.
fn weighs_stored_rows(rw: &Rewriter, contraction: &Contraction, factors: [Id; 2]) -> bool {
    const MIN_ROW: usize = 64;
    let sides = [(&contraction.lhs, Role::Row), (&contraction.rhs, Role::Column)];
    let has_rows = |((layout, role), factor): ((&Layout, Role), Id)| {
        matches!(rw.term(factor).op, Op::Parameter(_) | Op::Result(_))
            && contraction.axes(role).any(|axis| layout.strides[axis] == 1 && layout.shape[axis] >= MIN_ROW)
    };
    !is_degenerate(contraction) && sides.into_iter().zip(factors).any(has_rows)
}

fn is_exact_in_f32(factors: [DType; 2], depth: usize) -> bool {
    let [a, b] = factors.map(DType::integer_range).map(|(least, greatest)| greatest.max(-least) as f64);
    !factors.iter().any(|dtype| dtype.is_float()) && a * b * depth as f64 <= f64::from(1 << f32::MANTISSA_DIGITS)
}

/// Whether it reuses too little for blocking to pay: an inner or outer product, a short matrix-vector
/// product, a depthwise convolution, or a tiny matrix applied to many pixels or points.
pub fn is_degenerate(contraction: &Contraction) -> bool {
    let contraction = contraction.normalized();
    let [batch, rows, columns, depth] =
        [Role::Batch, Role::Row, Role::Column, Role::Depth].map(|role| contraction.size(role));
    let is_window = contraction.axes(Role::Depth).count() > 1 && (batch > 1 || depth <= 256);
    // The micro-kernel reads a matrix where it lies if its kept axis is the innermost.
    let (matrix, role) = if rows > columns { (&contraction.lhs, Role::Row) } else { (&contraction.rhs, Role::Column) };
    let is_ready =
        batch == 1 && contraction.axes(role).any(|axis| matrix.strides[axis] == 1 && matrix.shape[axis] >= 16);
    let is_short = depth <= if is_ready { 7 } else { 16 };
    let mixes_channels = rows >= 4096 && columns.max(depth) <= 4;
    depth == 1 || rows.max(columns) == 1 || mixes_channels || (rows.min(columns) == 1 && (is_short || is_window))
}

fn thin_dot_to_sum(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Contract(contraction) = &term.op else { return None };
    if !is_degenerate(contraction) && !reads_widened_once(rw, contraction, &term.operands) {
        return None;
    }
    let Contraction { lhs, rhs, out } = contraction.normalized();
    let mut order: Vec<_> = (0..out.rank()).collect();
    order.sort_by_key(|&axis| -out.strides[axis]);
    let lane = term.ty.dtype.lane().dtype();
    let factors = [(lhs, term.operands[0]), (rhs, term.operands[1])].map(|(layout, operand)| {
        let factor = rw.view(&layout.select(order.iter().copied()), operand);
        cast(rw, factor, lane)
    });
    let products = rw.add(Op::Binary(Binary::Multiply), &factors, Type::new(lane, out.len()));
    let sums = Op::Reduce(Reduction::Sum, out.select(order).coalesced());
    let sums = rw.add(sums, &[products], Type::new(lane, term.ty.len));
    Some(cast(rw, sums, term.ty.dtype))
}

fn cast(rw: &mut Rewriter, class: Id, dtype: DType) -> Id {
    let ty = rw.ty(class);
    if ty.dtype == dtype { class } else { rw.add(Op::Cast, &[class], Type::new(dtype, ty.len)) }
}
