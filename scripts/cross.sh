#!/usr/bin/env bash
# cross.sh [steps]. Checks, from x86-64 Linux, the systems that the usual tests do not run on, and the library's size.
source "$(dirname "$0")/targets.sh"

# The CPU tests under emulation, which is the only run of the NEON code. They include the kept exported
# files, which were written on x86-64.
arm() {
  need_arm_tools
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$arm_cc \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="${arm_runner[*]}" \
    EXCUBECL_GRAPHS=${EXCUBECL_GRAPHS:-300} \
    cargo_for "$arm_linux" test --release --tests --no-fail-fast --workspace --features excubecl-runtime/jit \
    --exclude excubecl-gpu --exclude excubecl-nif --exclude excubecl-ffi --exclude excubecl-cli
}

# size_on TARGET COMPILER CRATE_TYPES LIMIT
# What the CPU-only library adds to a stripped program that uses every function.
size_on() {
  local out=$CARGO_TARGET_DIR/$1/library main='int main(void) {}' used added
  mapfile -t used < <(grep -o 'ex_cubecl_[a-z_]*(' native/ffi/include/ex_cubecl.h | sed 's/^/-Wl,-u,/; s/($//')
  build_library "$1" "$3" "" && "$2" -s -x c - -o "$out/empty" <<<"$main" &&
    "$2" -s -x c - -x none "${used[@]}" "$out/libex_cubecl.a" -lpthread -ldl -lm -Wl,--gc-sections -o "$out/whole" <<<"$main" ||
    return
  added=$(($(wc -c <"$out/whole") - $(wc -c <"$out/empty")))
  echo "On $1 the library adds $added bytes, and the limit is $4."
  ((added < $4))
}

size() {
  local status=0
  size_on "$host" cc staticlib,cdylib 4000000 || status=1
  need_arm_tools
  size_on "$arm_linux" "$arm_cc" staticlib 3000000 && return "$status"
}

android() { build_library aarch64-linux-android staticlib ""; }
ios() { build_library aarch64-apple-ios staticlib ""; }

macos() { cargo_for aarch64-apple-darwin check --workspace; }
windows() { cargo_for x86_64-pc-windows-msvc check --workspace; }
android_gpu() { cargo_for aarch64-linux-android check --package excubecl-ffi; }
ios_gpu() { cargo_for aarch64-apple-ios check --package excubecl-ffi; }

all="size arm android ios macos windows android_gpu ios_gpu"
failed=""
for step in ${*:-$all}; do
  [[ " $all " == *" $step "* ]] || fail "The steps are: $all"
  echo "== $step"
  ("$step") || failed+=" $step"
done
[ -z "$failed" ] || fail "These steps failed:$failed"
