#!/usr/bin/env bash
# Builds the excubecl command, stripped, in _build.
source "$(dirname "$0")/setup.sh"

need_rust
cargo build --release --package excubecl-cli
mkdir -p _build
strip -o _build/excubecl "$CARGO_TARGET_DIR/release/excubecl"
echo "_build/excubecl has $(($(wc -c <_build/excubecl))) bytes"
