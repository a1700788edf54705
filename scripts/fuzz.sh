#!/usr/bin/env bash
# fuzz.sh [minutes]. Fuzzes the loader of exported files, starting from random graphs and a file with entries and state.
source "$(dirname "$0")/setup.sh"

need_rust
has cargo-fuzz || fail "Run: cargo install --locked cargo-fuzz"

corpus=$cache/fuzz/corpus
if [ ! -d "$corpus" ]; then
  cargo test --release --workspace --test random_graphs files_run
  mkdir -p "$corpus"
  find "$CARGO_TARGET_DIR/tmp/exported-graphs" -type f -size -8k -exec cp {} "$corpus" \;
fi
cargo test --release --workspace --test exported_files entries_share
cp "$CARGO_TARGET_DIR/tmp/exported-files/entries" "$corpus"

# Sanitizers are unstable, and the variable lets a stable compiler use them.
RUSTC_BOOTSTRAP=1 CARGO_INCREMENTAL=0 cargo fuzz run --fuzz-dir native/runtime/fuzz --target-dir "$cache/fuzz/target" \
  load "$corpus" -- -max_total_time=$((${1:-20} * 60)) -max_len=8192 -timeout=30 -artifact_prefix="$cache/fuzz/"
