//! Decompositions and solves, against the identities that their results satisfy.

use excubecl_host::levels;
use excubecl_ir::Decomposition::{self, *};
use excubecl_ir::{DType, Matrices, Routine};
use num_complex::Complex64;

use crate::{Data, run_on};

const ZERO: Complex64 = Complex64::ZERO;

#[derive(Clone, Debug)]
struct Matrix(Vec<Vec<Complex64>>);

impl Matrix {
    fn from_fn(rows: usize, columns: usize, mut element: impl FnMut(usize, usize) -> Complex64) -> Matrix {
        Matrix((0..rows).map(|row| (0..columns).map(|column| element(row, column)).collect()).collect())
    }

    fn real<const N: usize>(rows: &[[f64; N]]) -> Matrix {
        Matrix::from_fn(rows.len(), N, |row, column| rows[row][column].into())
    }

    fn identity(size: usize) -> Matrix {
        Matrix::from_fn(size, size, |row, column| f64::from(u8::from(row == column)).into())
    }

    /// The first row, on the diagonal of a matrix of this shape.
    fn diagonal(&self, rows: usize, columns: usize) -> Matrix {
        Matrix::from_fn(rows, columns, |row, column| if row == column { self.0[0][row] } else { ZERO })
    }

    fn shape(&self) -> (usize, usize) {
        (self.0.len(), self.0[0].len())
    }

    fn adjoint(&self) -> Matrix {
        Matrix::from_fn(self.shape().1, self.shape().0, |row, column| self.0[column][row].conj())
    }

    fn triangle(&self, lower: bool) -> Matrix {
        let element = |row: usize, column: usize| {
            if row == column || (row > column) == lower { self.0[row][column] } else { ZERO }
        };
        Matrix::from_fn(self.shape().0, self.shape().1, element)
    }

    fn times(&self, other: &Matrix) -> Matrix {
        let element = |row: usize, column: usize| self.0[row].iter().zip(&other.0).map(|(a, b)| a * b[column]).sum();
        Matrix::from_fn(self.shape().0, other.shape().1, element)
    }

    fn elements(&self) -> impl Iterator<Item = Complex64> {
        self.0.iter().flatten().copied()
    }
}

#[derive(Clone, Copy, Debug)]
struct Kind {
    dtype: DType,
    complex: bool,
    /// An index of `levels()`, whose rounding differs.
    level: usize,
}

const F64: Kind = Kind { dtype: DType::F64, complex: false, level: 0 };

fn kinds() -> impl Iterator<Item = Kind> {
    let types = (0..levels().len()).map(|level| (DType::F64, level)).chain([(DType::F32, 0)]);
    types.flat_map(|(dtype, level)| [false, true].map(|complex| Kind { dtype, complex, level }))
}

const SIZES: [usize; 8] = [1, 2, 3, 4, 5, 17, 70, 150];
const SHAPES: [(usize, usize); 10] =
    [(1, 1), (1, 4), (4, 1), (3, 3), (5, 9), (9, 5), (40, 40), (30, 90), (200, 70), (140, 140)];

impl Kind {
    fn random(self, rng: &mut fastrand::Rng, rows: usize, columns: usize) -> Matrix {
        let mut part = |is_used: bool| if is_used { f64::from(rng.i16(..)) / 32768.0 } else { 0.0 };
        Matrix::from_fn(rows, columns, |_, _| Complex64::new(part(true), part(self.complex)))
    }

    /// Decomposes a batch of an identity and then the given matrix, and gives the latter's results, which
    /// have these numbers of rows.
    fn decompose<const N: usize>(
        self,
        decomposition: Decomposition,
        operands: &[&Matrix],
        heights: [usize; N],
    ) -> [Matrix; N] {
        let data = operands.iter().map(|matrix| {
            let (rows, columns) = matrix.shape();
            let first = Matrix::from_fn(rows, columns, |row, column| f64::from(u8::from(row == column)).into());
            let parts = |element: Complex64| [element.re, element.im].into_iter().take(1 + usize::from(self.complex));
            Data::floats(self.dtype, first.elements().chain(matrix.elements()).flat_map(parts))
        });
        let (data, (rows, columns)) = (data.collect::<Vec<_>>(), operands[0].shape());
        let routine = Routine::Decompose(decomposition, Matrices { batch: 2, rows, columns, complex: self.complex });
        let results = run_on(levels()[self.level], &routine, &data.iter().collect::<Vec<_>>());
        std::array::from_fn(|index| {
            let is_real = !self.complex || matches!((decomposition, index), (Lu | Eigh, 0) | (Svd { .. }, 1));
            let floats = results[index].to_floats();
            let element = |parts: &[f64]| Complex64::new(parts[0], parts.get(1).copied().unwrap_or(0.0));
            let elements: Vec<_> =
                floats[floats.len() / 2..].chunks(if is_real { 1 } else { 2 }).map(element).collect();
            Matrix(elements.chunks(elements.len() / heights[index]).map(<[_]>::to_vec).collect())
        })
    }

    #[track_caller]
    fn assert_close(self, actual: &Matrix, expected: &Matrix) {
        let (rows, columns) = expected.shape();
        let epsilon = if self.dtype == DType::F32 { f32::EPSILON.into() } else { f64::EPSILON };
        let greatest = expected.elements().fold(0.0, |greatest: f64, element| greatest.max(element.norm()));
        let bound = 10.0 * (rows + columns) as f64 * epsilon * greatest;
        assert_eq!(actual.shape(), expected.shape());
        for (a, b) in actual.elements().zip(expected.elements()) {
            assert!((a - b).norm() <= bound, "{self:?} {rows} x {columns}: {a} is not {b}");
        }
    }

    #[track_caller]
    fn assert_orthonormal(self, columns: &Matrix) {
        self.assert_close(&columns.adjoint().times(columns), &Matrix::identity(columns.shape().1));
    }

    fn check_qr_and_svd(self, a: &Matrix) {
        let (rows, columns) = a.shape();
        for full in [false, true] {
            let or_short = |size| if full { size } else { rows.min(columns) };
            let [q, r] = self.decompose(Qr { full }, &[a], [rows, or_short(rows)]);
            self.assert_close(&q.times(&r.triangle(false)), a);
            assert!(r.elements().eq(r.triangle(false).elements()));
            self.assert_orthonormal(&q);
            let [u, s, vh] = self.decompose(Svd { full }, &[a], [rows, 1, or_short(columns)]);
            self.assert_close(&u.times(&s.diagonal(or_short(rows), or_short(columns))).times(&vh), a);
            self.assert_orthonormal(&u);
            self.assert_orthonormal(&vh.adjoint());
            assert!(s.0[0].is_sorted_by(|a, b| a.re >= b.re && b.re >= 0.0));
        }
    }

    fn check_eigh(self, a: &Matrix) {
        let size = a.shape().0;
        let [values, vectors] = self.decompose(Eigh, &[a], [1, size]);
        self.assert_close(&vectors.times(&values.diagonal(size, size)).times(&vectors.adjoint()), a);
        self.assert_orthonormal(&vectors);
        assert!(values.0[0].is_sorted_by(|a, b| a.re.abs() >= b.re.abs()));
    }

    fn check_lu(self, a: &Matrix) {
        let [p, l, u] = self.decompose(Lu, &[a], [a.shape().0; 3]);
        self.assert_close(&p.times(&l.triangle(true)).times(&u.triangle(false)), a);
        assert!(l.elements().all(|element| element.norm() <= 1.0 + 1e-6));
    }
}

#[test]
fn qr_and_svd_reconstruct() {
    let mut rng = fastrand::Rng::with_seed(8);
    for (kind, (rows, columns)) in kinds().flat_map(|kind| SHAPES.map(|shape| (kind, shape))) {
        kind.check_qr_and_svd(&kind.random(&mut rng, rows, columns));
    }
}

#[test]
fn thin_f32_matrices_agree_with_f64_however_dependent_their_columns() {
    let mut rng = fastrand::Rng::with_seed(16);
    let rounded = |element: Complex64| Complex64::new((element.re as f32).into(), (element.im as f32).into());
    for (complex, (rows, columns)) in
        [false, true].into_iter().flat_map(|c| [(c, (64, 1)), (c, (700, 9)), (c, (1100, 33))])
    {
        let (single, double) = (Kind { dtype: DType::F32, complex, level: 0 }, Kind { complex, ..F64 });
        for (independence, grading) in [(1.0, 1.0), (1.0, 3.0), (1e-2, 1.0), (1e-3, 1.0), (1e-5, 1.0), (0.0, 1.0)] {
            let noise = double.random(&mut rng, rows, columns);
            let a = Matrix::from_fn(rows, columns, |row, column| {
                rounded((noise.0[row][0] + noise.0[row][column] * independence) * f64::powi(grading, column as i32))
            });
            let [q, r] = single.decompose(Qr { full: false }, &[&a], [rows, columns]);
            assert_rounding_apart(&q.adjoint().times(&q), &Matrix::identity(columns));
            assert_rounding_apart(&r, &double.decompose(Qr { full: false }, &[&a], [rows, columns])[1]);
            assert_rounding_apart(&q.times(&r), &a);
            for a in [a.adjoint(), a] {
                let heights = [a.shape().0, 1, columns];
                let [u, s, vh] = single.decompose(Svd { full: false }, &[&a], heights);
                assert_rounding_apart(&s, &double.decompose(Svd { full: false }, &[&a], heights)[1]);
                assert_rounding_apart(&u.adjoint().times(&u), &Matrix::identity(columns));
                assert_rounding_apart(&vh.times(&vh.adjoint()), &Matrix::identity(columns));
                assert_rounding_apart(&u.times(&s.diagonal(columns, columns)).times(&vh), &a);
            }
        }
    }
}

/// Within a few roundings to f32 of the greatest element.
#[track_caller]
fn assert_rounding_apart(actual: &Matrix, expected: &Matrix) {
    let bound = 4.0 * f64::from(f32::EPSILON) * expected.elements().map(Complex64::norm).fold(0.0, f64::max);
    for (a, b) in actual.elements().zip(expected.elements()) {
        assert!((a - b).norm() <= bound, "{:?}: {a} is not {b}", expected.shape());
    }
}

#[test]
fn a_thin_matrix_keeps_the_signs_of_nx_and_spreads_a_nan() {
    let single = Kind { dtype: DType::F32, ..F64 };
    let mut a = Matrix::real(&[[2.0, -3.0]]).diagonal(100, 2);
    let [_, r] = single.decompose(Qr { full: false }, &[&a], [100, 2]);
    assert_rounding_apart(&r, &Matrix::real(&[[2.0, 0.0], [0.0, -3.0]]));
    a.0[99][1] = f64::NAN.into();
    assert!(single.decompose(Svd { full: false }, &[&a], [100, 1, 2])[1].elements().all(Complex64::is_nan));
}

#[test]
fn square_decompositions_and_solves_reconstruct() {
    let mut rng = fastrand::Rng::with_seed(9);
    for (kind, size) in kinds().flat_map(|kind| SIZES.map(|size| (kind, size))) {
        let a = kind.random(&mut rng, size, size);
        kind.check_lu(&a);
        kind.check_eigh(&Matrix::from_fn(size, size, |row, column| a.0[row][column] + a.0[column][row].conj()));

        let shift = |row, column| if row == column { 2.0 * size as f64 } else { 0.0 };
        let steady = Matrix::from_fn(size, size, |row, column| a.0[row][column] + shift(row, column));
        let positive = steady.times(&steady.adjoint());
        let [l] = kind.decompose(Cholesky, &[&positive], [size]);
        kind.assert_close(&l.times(&l.adjoint()), &positive);
        assert!(l.elements().eq(l.triangle(true).elements()));

        let shuffled = Matrix(steady.0.iter().rev().cloned().collect());
        for width in [1, 100] {
            let b = kind.random(&mut rng, size, width);
            kind.assert_close(&shuffled.times(&kind.decompose(Solve { width }, &[&shuffled, &b], [size])[0]), &b);
            for lower in [false, true] {
                let [x] = kind.decompose(TriangularSolve { width, lower }, &[&steady, &b], [size]);
                kind.assert_close(&steady.triangle(lower).times(&x), &b);
            }
        }
    }
}

#[test]
fn determinants_agree_with_expansion_by_minors() {
    fn expand(a: &[Vec<Complex64>]) -> Complex64 {
        let minor = |column| a[1..].iter().map(|row| [&row[..column], &row[column + 1..]].concat()).collect::<Vec<_>>();
        let term =
            |column: usize| a[0][column] * expand(&minor(column)) * if column.is_multiple_of(2) { 1.0 } else { -1.0 };
        if a.is_empty() { Complex64::ONE } else { (0..a.len()).map(term).sum() }
    }
    let mut rng = fastrand::Rng::with_seed(10);
    for (kind, size) in kinds().flat_map(|kind| [1, 2, 3, 6].map(|size| (kind, size))) {
        let a = kind.random(&mut rng, size, size);
        kind.assert_close(&kind.decompose(Determinant, &[&a], [1])[0], &Matrix(vec![vec![expand(&a.0)]]));
    }
}

#[test]
fn deficient_huge_and_tiny_matrices_decompose() {
    let mut rng = fastrand::Rng::with_seed(11);
    for size in [2, 4, 9, 40, 140] {
        let thin = F64.random(&mut rng, size, size / 2);
        let deficient = thin.times(&thin.adjoint());
        let scaled = |factor: f64| Matrix::from_fn(size, size, |row, column| deficient.0[row][column] * factor);
        let ones = Matrix::from_fn(size, size, |_, _| Complex64::ONE);
        for a in [scaled(1.0), scaled(0.0), scaled(1e200), scaled(1e-200), Matrix::identity(size), ones.clone()] {
            F64.check_qr_and_svd(&a);
            F64.check_eigh(&a);
            F64.check_lu(&a);
        }
        assert_eq!(F64.decompose(Determinant, &[&ones], [1])[0].0, [[ZERO]]);
        let [x] = F64.decompose(Solve { width: size }, &[&ones, &deficient], [size]);
        assert!(x.elements().any(|element| !element.is_finite()));
        assert!(F64.decompose(Cholesky, &[&scaled(-1.0)], [size])[0].0[0][0].is_nan());
    }
}

#[test]
fn input_that_is_not_finite_gives_results_that_are_not() {
    let mut rng = fastrand::Rng::with_seed(12);
    for (kind, size) in kinds().flat_map(|kind| [1, 3, 40].map(|size| (kind, size))) {
        for bad in [f64::NAN, f64::INFINITY] {
            let mut a = kind.random(&mut rng, size, size);
            a.0[size - 1][0] = bad.into();
            let results = [
                &kind.decompose(Qr { full: true }, &[&a], [size; 2])[..],
                &kind.decompose(Lu, &[&a], [size; 3]),
                &kind.decompose(Cholesky, &[&a], [size]),
                &kind.decompose(Eigh, &[&a], [1, size]),
                &kind.decompose(Svd { full: true }, &[&a], [size, 1, size]),
                &kind.decompose(Solve { width: size }, &[&a, &a], [size]),
                &kind.decompose(Determinant, &[&a], [1]),
            ];
            assert!(results.iter().all(|results| results.iter().flat_map(Matrix::elements).any(|x| !x.is_finite())));
        }
    }
}

#[test]
fn signs_and_orders_are_those_of_nx() {
    let [_, r] = F64.decompose(Qr { full: false }, &[&Matrix::real(&[[-3.0, 2.0], [0.0, -1.0]])], [2, 2]);
    F64.assert_close(&r, &Matrix::real(&[[-3.0, 2.0], [0.0, -1.0]]));
    let [q, r] = F64.decompose(Qr { full: false }, &[&Matrix::real(&[[3.0, 5.0], [4.0, 10.0]])], [2, 2]);
    F64.assert_close(&q, &Matrix::real(&[[0.6, 0.8], [0.8, -0.6]]));
    F64.assert_close(&r, &Matrix::real(&[[5.0, 11.0], [0.0, -2.0]]));

    let [values, vectors] = F64.decompose(Eigh, &[&Matrix::real(&[[-7.0, 12.0], [12.0, 0.0]])], [1, 2]);
    F64.assert_close(&values, &Matrix::real(&[[-16.0, 9.0]]));
    F64.assert_close(&vectors, &Matrix::real(&[[0.8, 0.6], [-0.6, 0.8]]));

    let signs = Matrix::real(&[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, -1.0]]);
    let [u, _, vh] = F64.decompose(Svd { full: true }, &[&signs], [3, 1, 3]);
    F64.assert_close(&u, &signs);
    F64.assert_close(&vh, &Matrix::identity(3));
}

#[test]
fn sparse_graded_and_clustered_matrices_converge() {
    let mut rng = fastrand::Rng::with_seed(13);
    for _ in 0..std::env::var("CASES").map_or(600, |cases| cases.parse().unwrap()) {
        let (kind, size) = (Kind { complex: rng.bool(), ..F64 }, rng.usize(1..24));
        let (dense, form, step) = (kind.random(&mut rng, size, size), rng.u8(..6), rng.f64() * 12.0 - 6.0);
        let a = Matrix::from_fn(size, size, |row, column| {
            let (element, is_banded) = (dense.0[row][column], column == row || column == row + 1);
            match form {
                0 => element * 10f64.powf(step * (row + column) as f64),
                1 if is_banded => element * 10f64.powf(step * row as f64),
                2 if is_banded => element * 10f64.powi(-rng.i32(0..20)),
                3 if rng.u8(..6) == 0 => element.re.signum().into(),
                4 => element * 1e-15 + f64::from(u8::from(row == column)),
                5 => element * 10f64.powi(rng.i32(-300..0)),
                _ => ZERO,
            }
        });
        kind.check_qr_and_svd(&a);
        kind.check_eigh(&Matrix::from_fn(size, size, |row, column| a.0[row][column] + a.0[column][row].conj()));
    }
}

#[test]
fn halves_join_whatever_their_spectra() {
    let mut rng = fastrand::Rng::with_seed(17);
    for case in 0..std::env::var("CASES").map_or(160, |cases| cases.parse().unwrap()) {
        let (size, decay, glue) = (rng.usize(33..110), rng.f64(), 10f64.powi(-rng.i32(0..18)));
        let mut entry = |row: usize, column: usize| match (case % 8, row - column) {
            // Wilkinson's, whose values come in close pairs, and several of those barely joined.
            (0, 0) => (row as f64 - (size / 2) as f64).abs(),
            (1, 0) => ((row % 11) as f64 - 5.0).abs(),
            (1, 1) if row.is_multiple_of(11) => glue,
            (2, 0) => 2.0,
            (0..=2, 1) => 1.0,
            (3, 0 | 1) => (rng.f64() - 0.5) * 10f64.powi(-rng.i32(0..20)),
            (4, _) => (rng.f64() - 0.5) * decay.powi((row + column) as i32),
            (5, distance) => glue * rng.f64() + f64::from(u8::from(distance == 0)),
            (6, distance) => (-decay * glue * (distance * distance) as f64).exp(),
            (7, _) if rng.u8(..40) == 0 => 1.0,
            _ => 0.0,
        };
        let lower =
            Matrix::from_fn(size, size, |row, column| if row < column { ZERO } else { entry(row, column).into() });
        F64.check_eigh(&Matrix::from_fn(size, size, |row, column| lower.0[row.max(column)][row.min(column)]));
    }
}

#[test]
fn a_matrix_large_enough_to_share_out_decomposes() {
    let (size, mut rng) = (370, fastrand::Rng::with_seed(14));
    let a = F64.random(&mut rng, size, size);
    F64.check_eigh(&Matrix::from_fn(size, size, |row, column| a.0[row][column] + a.0[column][row]));
    let [u, s, vh] = F64.decompose(Svd { full: false }, &[&a], [size, 1, size]);
    F64.assert_close(&u.times(&s.diagonal(size, size)).times(&vh), &a);
}

#[test]
fn values_that_differ_only_by_rounding_converge() {
    let mut rng = fastrand::Rng::with_seed(15);
    for _ in 0..3000 {
        let noise = F64.random(&mut rng, 15, 15);
        let a =
            Matrix::from_fn(15, 15, |row, column| noise.0[row][column] * 1e-15 + f64::from(u8::from(row == column)));
        let [_, values, _] = F64.decompose(Svd { full: false }, &[&a], [15, 1, 15]);
        F64.assert_close(&values.diagonal(15, 15), &Matrix::identity(15));
    }
}
