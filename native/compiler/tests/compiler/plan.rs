//! What a program copies, shares and keeps alive.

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
