//! Exported, with some of its arguments frozen, a random graph gives the very bytes that it gives under `jit`.
//!
//! The files stay in the target folder, where `make fuzz` finds its first inputs.

use std::path::Path;

use excubecl_runtime::file::{ExportOptions, Exported, export};
use excubecl_runtime::{Buffer, Device, jit};

use crate::generator::{Kind, generate};

#[test]
fn files_run_as_their_graphs_do() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("exported-graphs");
    std::fs::create_dir_all(&folder).unwrap();
    let cases = (0..300).map(|seed| (seed, generate(Kind::Any, seed, 1 + seed as usize % 12)));
    for (seed, case) in cases.filter(|(_, case)| !case.function.graph.has_effects()) {
        let arguments = case.function.graph.parameters.iter().zip(&case.arguments);
        let arguments: Vec<_> =
            arguments.map(|(&ty, bytes)| Buffer::from_bytes(Device::Cpu, ty, bytes).unwrap()).collect();
        let mut random = fastrand::Rng::with_seed(seed);
        let frozen: Vec<_> = arguments.iter().map(|argument| random.bool().then(|| argument.clone())).collect();
        let inputs = arguments.iter().zip(&frozen).filter(|(_, weight)| weight.is_none());
        let inputs: Vec<_> = inputs.map(|(input, _)| input.clone()).collect();

        let path = folder.join(seed.to_string());
        export(&case.function, &frozen, &ExportOptions::default(), &path).unwrap();
        let loaded = Exported::open(&path).unwrap().load(Device::Cpu).unwrap().entries()[0].executable.clone();
        let expected = jit::compile(case.function, jit::Options::default()).unwrap().executable.run(arguments).unwrap();
        // The second run finds the weights as they were, though the first may have updated copies of them.
        for _ in 0..2 {
            let found = loaded.run(inputs.clone()).unwrap();
            assert!(found.iter().map(Buffer::host_bytes).eq(expected.iter().map(Buffer::host_bytes)), "seed {seed}");
        }
    }
}
