//! The eigenvalues and eigenvectors of `D + z zᵀ`, where the diagonal's elements, the *poles*, differ and no term of
//! `z` is zero.
//!
//! The eigenvalues are the roots of `1 + Σ z² / (pole - x)`: one after each pole.

use excubecl_host::{Context, OutOfMemory, dispatch_narrow};

use super::matrix::Block;
use super::number::norm;
use super::product::halved;
use crate::work::{Done, Room, for_both};

/// The nearest pole, and the offset from it. Their sum would lose the digits that tell close roots apart.
pub type Root = [f64; 2];

/// A root takes about four steps. After this many, every other step is a bisection.
const MAX_PLAIN_STEPS: usize = 16;
/// Enough for the bisections to fix every bit.
const MAX_STEPS: usize = MAX_PLAIN_STEPS + 2 * 64;
/// A term of a sum over the poles takes as long as this many of a product's multiply-adds.
const PRODUCTS_PER_TERM: usize = 16;

/// The poles rise.
pub fn find_roots(context: &Context, poles: &[f64], terms: &[f64]) -> Result<Room<Root>, OutOfMemory> {
    let mut roots = Room::new(poles.len())?;
    find_some(context, poles, terms, 0, &mut roots)?;
    Ok(roots)
}

fn find_some(context: &Context, poles: &[f64], terms: &[f64], first: usize, roots: &mut [Root]) -> Done {
    if let Some(each) = halved(context, 4 * PRODUCTS_PER_TERM * roots.len() * poles.len()) {
        let (low, high) = roots.split_at_mut(roots.len() / 2);
        let halves = [(first + low.len(), high), (first, low)];
        return for_both(context, halves, &|(first, roots)| find_some(&each, poles, terms, first, roots));
    }
    dispatch_narrow!(context.level, _simd => for (at, root) in (first..).zip(roots) {
        *root = root_after(poles, terms, at);
    });
    Ok(())
}

/// Each step fits the sums over the poles on either side with one pole each, and goes to the root of that fit.
#[inline(always)]
fn root_after(poles: &[f64], terms: &[f64], at: usize) -> Root {
    let ((left, right), (left_terms, right_terms)) = (poles.split_at(at + 1), terms.split_at(at + 1));
    let gap = right.first().map(|next| next - poles[at]);
    // The last root is within the squared norm of `z` of its pole.
    let reach = gap.map_or_else(|| 2.0 * norm(terms).powi(2), |gap| gap / 2.0);
    let (mut root, mut is_from_left) = ([poles[at], reach], true);
    // Bounds on the offset's magnitude.
    let (mut least, mut most) = (0.0, reach);
    for step in 0..MAX_STEPS {
        let mut sides = [sums(left, left_terms, root), sums(right, right_terms, root)];
        let value = 1.0 + sides[0].0 + sides[1].0;
        if step == 0 && value < 0.0 && gap.is_some() {
            (root, is_from_left) = ([right[0], -reach], false);
        }
        let distance = root[1].abs();
        let rounding = 2.0 * (1.0 - sides[0].0 + sides[1].0) + distance * (sides[0].1 + sides[1].1);
        if value.abs() <= f64::EPSILON * rounding || most - least <= f64::EPSILON * most {
            break;
        }
        // From the right it is the mirror image.
        let sign = if is_from_left { 1.0 } else { -1.0 };
        if !is_from_left {
            sides.reverse();
        }
        *(if sign * value < 0.0 { &mut least } else { &mut most }) = distance;
        let fitted = root_of_fit(sign * value, [sides[0].1, sides[1].1], distance, gap);
        let is_trusted = least < fitted && fitted < most && (step < MAX_PLAIN_STEPS || step % 2 == 0);
        if (fitted - distance).abs() <= f64::EPSILON * distance {
            break;
        }
        root[1] = sign * if is_trusted { fitted } else { between(least, most, step) };
    }
    root
}

/// Halves the range at first, and later its count of floats, which finds a tiny offset too.
fn between(least: f64, most: f64, step: usize) -> f64 {
    if step < MAX_PLAIN_STEPS { least.midpoint(most) } else { f64::from_bits(least.to_bits().midpoint(most.to_bits())) }
}

/// The root of `constant - near / x + far / (gap - x)`, fitted at `x` to the value and to each side's slope.
#[inline(always)]
fn root_of_fit(value: f64, [near_slope, far_slope]: [f64; 2], x: f64, gap: Option<f64>) -> f64 {
    let near = x * x * near_slope;
    let Some(gap) = gap else { return near / (value + x * near_slope) };
    let (constant, far) = (value + x * near_slope - (gap - x) * far_slope, (gap - x) * (gap - x) * far_slope);
    let (linear, product) = (constant * gap + near + far, near * gap);
    let spread = (linear * linear - 4.0 * constant * product).abs().sqrt();
    if linear > 0.0 { 2.0 * product / (linear + spread) } else { (linear - spread) / (2.0 * constant) }
}

/// `Σ z² / (pole - x)`, and its slope.
#[inline(always)]
fn sums(poles: &[f64], terms: &[f64], [origin, offset]: Root) -> (f64, f64) {
    const LANES: usize = 8;
    let (mut values, mut slopes) = ([0.0; LANES], [0.0; LANES]);
    let ((poles, last_poles), (terms, last_terms)) = (poles.as_chunks::<LANES>(), terms.as_chunks::<LANES>());
    for (poles, terms) in poles.iter().zip(terms) {
        for lane in 0..LANES {
            let ratio = terms[lane] / ((poles[lane] - origin) - offset);
            values[lane] += terms[lane] * ratio;
            slopes[lane] += ratio * ratio;
        }
    }
    // Without the barrier, this last step makes the compiler choose narrow vectors for the loop.
    let [mut value, mut slope] = std::hint::black_box([values, slopes]).map(|lanes| lanes.iter().sum::<f64>());
    for (pole, term) in last_poles.iter().zip(last_terms) {
        let ratio = term / ((pole - origin) - offset);
        (value, slope) = (value + term * ratio, slope + ratio * ratio);
    }
    (value, slope)
}

/// The `z` of which the roots as found are exact. As Gu and Eisenstat showed, it is near the true one, and the vectors
/// that it gives are orthogonal however close the roots are.
pub fn exact_terms(context: &Context, poles: &[f64], terms: &[f64], roots: &[Root]) -> Result<Room<f64>, OutOfMemory> {
    let mut squares = Room::<f64>::new(poles.len())?;
    squares.fill(1.0);
    dispatch_narrow!(context.level, _simd => for (at, &[origin, offset]) in roots.iter().enumerate() {
        let (own, earlier) = (poles[at], squares[at]);
        for (square, pole) in squares.iter_mut().zip(poles) {
            *square *= ((pole - origin) - offset) / (pole - own);
        }
        // A root has no factor below the line at its own pole.
        squares[at] = earlier * (offset - (own - origin));
    });
    squares.iter_mut().zip(terms).for_each(|(square, &term)| *square = square.sqrt().copysign(term));
    Ok(squares)
}

/// A column for each root, and a row for each pole, in any order.
pub fn write_vectors(context: &Context, poles: &[f64], terms: &[f64], roots: &[Root], mut to: Block<f64>) -> Done {
    if let Some(each) = halved(context, PRODUCTS_PER_TERM * roots.len() * poles.len()) {
        let ((low, high), [left, right]) = (roots.split_at(roots.len() / 2), to.split_columns(roots.len() / 2));
        let halves = [(low, left), (high, right)];
        return for_both(context, halves, &|(roots, to)| write_vectors(&each, poles, terms, roots, to));
    }
    dispatch_narrow!(context.level, _simd => for (at, &[origin, offset]) in roots.iter().enumerate() {
        let column = to.column(at);
        for ((element, pole), term) in column.iter_mut().zip(poles).zip(terms) {
            *element = term / ((pole - origin) - offset);
        }
        let scale = norm(column).recip();
        column.iter_mut().for_each(|element| *element *= scale);
    });
    Ok(())
}
