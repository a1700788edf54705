//! What a test of the GPU does on a machine that has none. The tests of other crates include this file too.

use std::cell::Cell;
use std::io::Write;

thread_local! {
    /// Each test has a thread of its own.
    static IS_REPORTED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a test that needs a GPU can run. With no adapter it is reported as left out, and fails if `CI` is set.
pub fn is_present(adapter_count: usize) -> bool {
    if adapter_count == 0 {
        let is_required = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
        assert!(!is_required, "there is no GPU adapter, and CI is set, so the test may not be left out");
        if !IS_REPORTED.replace(true) {
            let test = std::thread::current().name().unwrap_or("a test").to_owned();
            // The harness would swallow `eprintln!` in a test that passes.
            _ = writeln!(std::io::stderr(), "Left out: {test}, because there is no GPU adapter.");
        }
    }
    adapter_count > 0
}
