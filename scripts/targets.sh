# Sourced by the scripts that build the C library, for this machine or another.
# shellcheck shell=bash
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# These builds have flags of their own, and would hold up the usual ones.
export CARGO_TARGET_DIR=$CARGO_TARGET_DIR/libraries CARGO_INCREMENTAL=0
need_rust
host=$(rustc -vV | sed -n 's/^host: //p')

arm_linux=aarch64-unknown-linux-gnu
arm_cc=aarch64-linux-gnu-gcc
arm_runner=(qemu-aarch64 -L /usr/aarch64-linux-gnu)

need_arm_tools() {
  has "${arm_runner[0]}" && has "$arm_cc" ||
    fail "Install qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, or their like."
}

# cargo_for TARGET COMMAND [arguments]. Where rustup cannot add the target, cargo builds the standard
# library from conda-forge's copy of its source.
cargo_for() {
  local target=$1 command=$2 version
  shift 2
  version=$(rustc --version | cut -d' ' -f2)
  local source=$cache/rust-src-$version/lib/rustlib/src/rust/library
  if [ -d "$(rustc --print target-libdir --target "$target")" ] ||
    { [ ! -d "$source" ] && has rustup && RUSTUP_MAX_RETRIES=0 rustup target add "$target"; }; then
    cargo "$command" --target "$target" "$@"
  else
    [ -d "$source" ] || conda_create "rust-src-$version" --no-deps "rust-src=$version" ||
      fail "Run: rustup target add $target"
    RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$source cargo "$command" -Zbuild-std --target "$target" "$@"
  fi
}

# build_library TARGET staticlib|cdylib FEATURES. The result is in $CARGO_TARGET_DIR/TARGET/library.
build_library() {
  # Vectorise, but make no extra copies of loops. `make bench-export` shows what that costs.
  local compact=(-Cllvm-args=-{unroll-runtime,unroll-allow-partial,unroll-allow-peeling}=false
    -Cllvm-args=-{enable-epilogue-vectorization,tail-dup-placement}=false
    -Cllvm-args=-{force-vector-interleave=1,inline-threshold=50,unswitch-threshold=0})
  # Cargo.toml says why Apple's libraries are not stripped.
  [[ $1 == *-apple-* ]] || compact+=(-Cstrip=debuginfo)
  cargo_for "$1" rustc --package excubecl-ffi --profile library --crate-type "$2" --no-default-features \
    --features "$3" -- "${compact[@]}"
}
