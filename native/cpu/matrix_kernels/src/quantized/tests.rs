//! Every way of multiplying, against the format's definition.

use excubecl_host::{Memory, levels};
use excubecl_ir::{Access, Body, DType, Fused, Instruction, Kernel, Lane, Layout, Store};

use super::*;

struct Case {
    matrix: Quantized,
    words: Vec<u32>,
    left: Vec<f32>,
    rows: usize,
    reading: Reading,
}

impl Case {
    fn random(seed: u64) -> Case {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pick = |sizes: &[usize]| sizes[random.usize(..sizes.len())];
        let (lines, depth) = (pick(&[2, 16, 17, 48, 100, 300]), pick(&[2, 31, 64, 96, 200, 1100]));
        let (rows, dtype) =
            (pick(&[1, 1, 2, 3, 5, 7, 13, 50, 100]), [DType::F32, DType::BF16, DType::F16][pick(&[0, 1, 2])]);
        let matrix = Quantized { bits: pick(&[4, 8]), lines, depth, is_depth_last: random.bool(), dtype };
        let first = random.usize(..lines - 1);
        let reading =
            [Reading::Lines(0..lines), Reading::Lines(first..lines), Reading::Depth][random.usize(..3)].clone();
        let mut word = |at: usize| match at % Quantized::group_words(matrix.bits) {
            // Two bf16 of either sign, from 2^-7 to 2^-6.
            ..Quantized::PANEL_LINES => random.u32(..) & 0x807f_807f | 0x3c00_3c00,
            _ => random.u32(..),
        };
        let words = (0..matrix.stored().len).map(&mut word).collect();
        let terms = if reading == Reading::Depth { lines } else { depth };
        Case { matrix, words, left: (0..rows * terms).map(|_| 2.0 * random.f32() - 1.0).collect(), rows, reading }
    }

    /// Before it is rounded to the matrix's type.
    fn element(&self, line: usize, step: usize) -> f32 {
        let bits = self.matrix.bits;
        let group = &self.words[line / 16 * self.matrix.panel_words() + step / 64 * Quantized::group_words(bits)..];
        let (block, byte) = (step / 32 % 2, step % 4);
        let (vector, bit) = if bits == 4 { (step / 4 % 8, 8 * byte + 4 * block) } else { (step / 4 % 16, 8 * byte) };
        let code = (group[16 * (1 + vector) + line % 16] >> bit) % (1 << bits);
        let units = if bits == 4 { f32::from(Quantized::LEVELS[code as usize]) - 64.0 } else { code as f32 - 128.0 };
        units * f32::from_bits(group[line % 16] >> (16 * block) << 16)
    }

    /// The right operand, as columns and terms.
    fn right(&self) -> Layout {
        let (Quantized { lines, depth, .. }, [across, along]) = (self.matrix, self.matrix.strides());
        match &self.reading {
            Reading::Lines(some) => {
                Layout::from_axes([(some.len(), across as isize), (depth, along as isize)], some.start * across)
            }
            Reading::Depth => Layout::from_axes([(depth, along as isize), (lines, across as isize)], 0),
        }
    }

    fn run(&self, set: Option<InstructionSet>, context: &Context) -> Vec<f32> {
        let right = self.right();
        let (rows, columns, terms) = (self.rows, right.shape[0], right.shape[1]);
        let result = Type::new(DType::F32, rows * columns);
        let layout = Layout::contiguous(&[result.len]);
        let epilogue = Fused {
            shape: layout.shape.clone(),
            reduced: vec![false],
            instructions: vec![(Instruction::Product, Lane::F32)],
            stores: vec![Store { value: 0, access: Access { operand: 0, layout, lookups: vec![] } }],
        };
        let lhs = Layout::from_axes([(rows, terms as isize), (columns, 0), (terms, 1)], 0);
        let rhs = Layout::from_axes([(rows, 0)].into_iter().chain(right.axes()), right.offset);
        let product = Product { lhs, rhs, ranks: [0, 1, 1], lane: Lane::F32, epilogue };
        let inputs = vec![Type::new(DType::F32, self.left.len()), self.matrix.stored()];
        let plan = QuantizedPlan::new(&product, self.matrix, &inputs, &[result], Precision::Int8);
        let body = Body::QuantizedProduct(product.into(), self.matrix);
        Kernel { inputs, outputs: vec![result], body }.verify().unwrap();

        let memory =
            |words: Vec<u32>| Memory::copy_of(&words.into_iter().flat_map(u32::to_ne_bytes).collect::<Vec<_>>());
        let [left, words] =
            [self.left.iter().map(|x| x.to_bits()).collect(), self.words.clone()].map(|words| memory(words).unwrap());
        let mut output = Memory::zeroed(result.size()).unwrap();
        let inputs = [Input::new(&left, false), Input::new(&words, false)];
        // SAFETY: the kernel is verified, and the operands are made from its types.
        unsafe { plan.run_with(set, context, &inputs, &[Output::new(&mut output)]) }.unwrap();
        output.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
    }

    /// `allowance` gives the error that each term may add, from its row and its place in that.
    fn check(&self, found: &[f32], dtype: DType, allowance: impl Fn(&[f32], usize) -> f32) {
        let (columns, terms) = (self.right().shape[0], self.right().shape[1]);
        let weight = |column, term| match &self.reading {
            Reading::Lines(lines) => self.element(lines.start + column, term),
            Reading::Depth => self.element(term, column),
        };
        let weights: Vec<_> =
            (0..columns * terms).map(|at| dtype.decode(dtype.encode(weight(at / terms, at % terms)))).collect();
        for (row, found) in self.left.chunks(terms).zip(found.chunks(columns)) {
            let allowances: Vec<_> = (0..terms).map(|term| allowance(row, term) + 1e-6 * row[term].abs()).collect();
            for (weights, &found) in weights.chunks(terms).zip(found) {
                let exact: f64 = row.iter().zip(weights).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
                let bound: f32 = allowances.iter().zip(weights).map(|(error, w)| error * w.abs()).sum();
                assert!(
                    (f64::from(found) - exact).abs() <= bound.into(),
                    "{found} is not {exact} in {:?}",
                    self.matrix
                );
            }
        }
    }
}

#[test]
fn floats_multiply_by_the_decoded_values() {
    for case in (0..150).map(Case::random) {
        for &level in levels() {
            let found = case.run(None, &Context { level, threads: 1 });
            case.check(&found, case.matrix.dtype, |_, _| 0.0);
            assert_eq!(case.run(None, &Context { level, threads: 3 }), found);
        }
    }
}

#[test]
fn bytes_err_by_half_a_step_of_each_block_and_agree_on_every_instruction_set() {
    let half_step = |row: &[f32], term: usize| {
        row.chunks(32).nth(term / 32).unwrap().iter().fold(0f32, |most, x| most.max(x.abs())) / 254.0
    };
    for case in (0..200).map(Case::random).filter(|case| case.reading != Reading::Depth) {
        let results: Vec<_> = (InstructionSet::all(levels()[0]).zip([3, 1, 2]))
            .map(|(set, threads)| case.run(Some(set), &Context { level: levels()[0], threads }))
            .collect();
        for found in &results {
            case.check(found, DType::F32, half_step);
            assert_eq!(found, &results[0]);
        }
    }
}

#[test]
fn a_row_that_is_not_finite_gives_no_number() {
    let mut cases = (0..).map(Case::random);
    let mut case = cases.find(|case| case.rows == 3 && case.reading != Reading::Depth).unwrap();
    (case.left[0], case.left[case.matrix.depth]) = (f32::NAN, f32::INFINITY);
    for set in InstructionSet::all(levels()[0]) {
        let found = case.run(Some(set), &Context::serial());
        let (spoilt, sound) = found.split_at(found.len() / 3 * 2);
        assert!(spoilt.iter().all(|x| x.is_nan()) && sound.iter().all(|x| x.is_finite()), "{set:?}");
    }
}
