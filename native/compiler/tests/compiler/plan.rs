//! What a program copies, shares and keeps alive.

use excubecl_frontend::Tensor;
use excubecl_ir::{DType, Move, Program, Reduction, Step};

use crate::{compiled, input};

fn shares_a_buffer_of(program: &Program, least_len: usize) -> bool {
    let is_shared = |moved: &Move| moved.keep && program.slots[moved.from].len >= least_len;
    program.steps.iter().any(|step| matches!(step, Step::Assign(moves) if moves.iter().any(is_shared)))
}

#[test]
fn a_loop_updates_its_state_in_place_though_it_also_reads_it() {
    let compiled = compiled(|b| {
        let state = [b.parameter(DType::S32, &[]), input(b, &[1000]), input(b, &[1]), input(b, &[1000])];
        b.while_loop(
            &state,
            |s| s[0].less(999.0),
            |s| {
                let updated = s[1].place(&[s[0] + 1.0], s[1].dynamic_slice(&[s[0]], &[1], &[1]) * 2.0);
                let total = s[2] + (s[1] * s[3]).reduce(Reduction::Sum, &[0]);
                vec![s[0] + 1.0, updated, total, s[3]]
            },
        )
    });
    assert!(!shares_a_buffer_of(&compiled.program, 1), "{}", compiled.program);
    assert_eq!(compiled.program.results[3], compiled.program.parameters[3]);
}

#[test]
fn a_branch_or_an_inner_loop_updates_in_place_what_is_also_read_after_it() {
    for is_loop in [false, true] {
        let compiled = compiled(|b| {
            let (old, at) = (input(b, &[10_000]) * 2.0, b.parameter(DType::S32, &[]));
            let one = b.full(1.0, DType::F32, &[1]);
            let new = match is_loop {
                true => b.while_loop(&[old, at], |s| s[1].less(9.0), |s| vec![s[0].place(&[s[1]], one), s[1] + 1.0]),
                false => b.cond(at, || vec![old.place(&[at], one)], || vec![old.place(&[at + 1.0], one)]),
            };
            vec![new[0], new[0].take(at, 0) * old.take(at, 0)]
        });
        assert!(!shares_a_buffer_of(&compiled.program, 10_000), "{}", compiled.program);
        assert!(compiled.report.peak_bytes < 41_000, "{}", compiled.program);
    }
}

#[test]
fn state_that_passes_through_loops_and_branches_stays_in_its_slot() {
    let compiled = compiled(|b| {
        let (start, one) = (b.parameter(DType::S32, &[]), b.full(1.0, DType::F32, &[1]));
        let inner = |s: &[_]| {
            let [at, x]: [Tensor; 2] = [s[0], s[1]];
            vec![at + 1.0, b.cond(at.less(5.0), || vec![x], || vec![x.place(&[at], one)])[0]]
        };
        let outer = |s: &[_]| vec![s[0] + 2.0, b.while_loop(s, |s| s[0].less(99.0), inner)[1]];
        b.while_loop(&[start, input(b, &[1000])], |s| s[0].less(99.0), outer)
    });
    let Program { steps, slots, .. } = &compiled.program;
    let moves_state = |step: &Step| matches!(step, Step::Assign(moves) if moves.iter().any(|m| slots[m.to].len > 1));
    assert!(!steps.iter().any(moves_state), "{}", compiled.program);
}

#[test]
fn an_update_copies_a_target_that_is_still_needed() {
    let compiled = compiled(|b| {
        let target = input(b, &[1000]);
        vec![target.place(&[b.parameter(DType::S32, &[])], input(b, &[4])), target]
    });
    assert!(shares_a_buffer_of(&compiled.program, 1000));
}

#[test]
fn temporaries_are_freed_after_their_last_reader() {
    let compiled = compiled(|b| {
        let weights = input(b, &[64, 64]);
        vec![(0..10).fold(input(b, &[64, 64]), |x, _| x.matmul(weights))]
    });
    assert_eq!(compiled.report.peak_bytes, 2 * 64 * 64 * 4);
    assert_eq!(compiled.program.kernels.len(), 1);
}
