//! Chooses how to transform a length, by a model of what each pass costs.

use super::butterflies::MAX_RADIX;
use super::passes::Pass;

/// Cycles for each vector of data in a pass of each radix, estimated from its instructions for Zen 3.
const RADIX_COSTS: [(usize, f64); 11] =
    [(2, 1.7), (3, 1.9), (4, 1.9), (5, 2.3), (6, 2.3), (7, 2.8), (8, 2.6), (9, 3.0), (10, 2.9), (12, 3.0), (16, 3.6)];
/// The same for a transposition or a product.
const SIMPLE_COST: f64 = 2.0;
/// Cycles for each number that is moved on its own.
const MOVE_COST: f64 = 1.5;
/// Up to this length, enough signals to fill the vectors stay in the cache together.
const MAX_ACROSS: usize = 64;
/// The rows of a butterfly fall in the same cache set if they are a multiple of a page apart, and a set holds this many.
const CACHE_WAYS: usize = 8;
pub const PAGE: usize = 4096;

pub enum Recipe {
    /// Each lane has a signal of its own, which goes through these radices.
    Across(Vec<usize>),
    /// The signal is a matrix. Its columns go through the first radices, and its rows through the second.
    Matrix([Vec<usize>; 2]),
    /// Rader's convolution, of one less than a prime length.
    Rader,
    /// Bluestein's convolution, of this length.
    Bluestein(usize),
}

/// What the choice depends on, apart from the length.
#[derive(Clone, Copy)]
pub struct Vectors {
    /// How many complex numbers each holds.
    pub width: usize,
    pub element_size: usize,
}

impl Vectors {
    pub fn recipe(self, len: usize) -> Recipe {
        let (mut cost, mut best) = self.direct(len);
        // A convolution takes at least two transforms, so it pays only beside a large radix.
        if len < 16 || prime_factors(len).all(|prime| prime <= 7) && cost.is_finite() {
            return best;
        }
        let convolution = |inner: usize| 2.0 * self.direct(inner).0 + SIMPLE_COST * self.vectors(inner);
        let rader = convolution(len - 1) + 2.0 * MOVE_COST * len as f64;
        if rader < cost && u32::try_from(len).is_ok() && prime_factors(len).eq([len]) {
            (cost, best) = (rader, Recipe::Rader);
        }
        for odd in [1, 3, 5, 9, 15] {
            let inner = odd * (2 * len - 1).div_ceil(odd).next_power_of_two();
            let bluestein = convolution(inner) + SIMPLE_COST * self.vectors(inner + len);
            if bluestein < cost {
                (cost, best) = (bluestein, Recipe::Bluestein(inner));
            }
        }
        best
    }

    fn vectors(self, len: usize) -> f64 {
        len.div_ceil(self.width) as f64
    }

    /// The cheapest way that needs no convolution. Its cost is infinite if there is none.
    fn direct(self, len: usize) -> (f64, Recipe) {
        let table = self.factorings(len);
        let radices = |mut index: usize| {
            let next = || {
                let Factoring { radix, rest, .. } = *table.get(index).filter(|_| index > 0)?;
                index = rest;
                Some(radix)
            };
            std::iter::from_fn(next).collect()
        };
        let (last, mut best) = (table.len() - 1, (f64::INFINITY, None));
        if len <= MAX_ACROSS {
            best.0 = (table[last].cost + 2.0 * SIMPLE_COST) * len as f64 / self.width as f64;
        }
        for (index, (rows, columns)) in table.iter().zip(table.iter().rev()).enumerate() {
            let (high, wide) = (self.vectors(rows.len), self.vectors(columns.len));
            let transposition = SIMPLE_COST * if Pass::can_transpose(rows.len, self.width) { 0.5 } else { 1.2 };
            // Short rows do not repay the start of a loop, and many rows are too many streams for a transposition.
            let cost = (rows.cost * (wide + 0.2) + 0.02 * wide * f64::from(rows.len.ilog2())) * rows.len as f64
                + columns.cost * (high + 0.2) * columns.len as f64
                + transposition * high * wide * self.width as f64;
            if rows.len.min(columns.len) >= self.width.max(2) && cost < best.0 {
                best = (cost, Some(index));
            }
        }
        let matrix = |index: usize| Recipe::Matrix([radices(index), radices(last - index)]);
        (best.0, best.1.map_or_else(|| Recipe::Across(radices(last)), matrix))
    }

    /// The cheapest radices of each divisor of `len`, in rising order.
    fn factorings(self, len: usize) -> Vec<Factoring> {
        let small: Vec<_> = (1..=len.isqrt()).filter(|&divisor| len.is_multiple_of(divisor)).collect();
        let large = small.iter().rev().filter(|&divisor| divisor * divisor != len).map(|divisor| len / divisor);
        let odd = (11..=MAX_RADIX).step_by(2).map(|radix| (radix, 2.0 + radix as f64 / 2.0));
        let thrashes = |radix: usize| radix > CACHE_WAYS && (len / radix * self.element_size).is_multiple_of(PAGE);
        let radices: Vec<_> =
            RADIX_COSTS.into_iter().chain(odd).filter(|(radix, _)| len.is_multiple_of(*radix)).collect();
        let mut table: Vec<Factoring> = Vec::new();
        for len in small.iter().copied().chain(large) {
            let mut best = Factoring { len, cost: if len == 1 { 0.0 } else { f64::INFINITY }, radix: 1, rest: 0 };
            for &(radix, cost) in radices.iter().filter(|(radix, _)| len.is_multiple_of(*radix)) {
                let rest = table.partition_point(|smaller| smaller.len < len / radix);
                let cost = table[rest].cost + cost * if thrashes(radix) { 2.0 } else { 1.0 };
                if cost < best.cost {
                    best = Factoring { len, cost, radix, rest };
                }
            }
            table.push(best);
        }
        table
    }
}

#[derive(Clone, Copy)]
struct Factoring {
    len: usize,
    cost: f64,
    radix: usize,
    /// The index of the factoring of `len / radix`.
    rest: usize,
}

/// Each once, in rising order.
pub fn prime_factors(mut number: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let prime = (2..=number.isqrt()).chain([number]).find(|&prime| prime > 1 && number.is_multiple_of(prime))?;
        while number.is_multiple_of(prime) {
            number /= prime;
        }
        Some(prime)
    })
}
