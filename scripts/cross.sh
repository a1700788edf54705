#!/usr/bin/env bash
# cross.sh [steps]. Checks, from x86-64 Linux, the systems that the usual tests do not run on, and the library's size.
source "$(dirname "$0")/targets.sh"

# The CPU tests under emulation, which is the only run of the NEON code. They include the kept exported
# file, which was written on x86-64.
arm() {
  has qemu-aarch64 && has aarch64-linux-gnu-gcc ||
    fail "Install qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, or their like."
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
    EXCUBECL_GRAPHS=${EXCUBECL_GRAPHS:-300} \
    cargo_for aarch64-unknown-linux-gnu test --release --tests --no-fail-fast --workspace --features excubecl-runtime/jit \
    --exclude excubecl-gpu --exclude excubecl-nif --exclude excubecl-ffi --exclude excubecl-cli
}

# What the CPU-only library adds to a stripped program that uses every function.
size() {
  local out=$CARGO_TARGET_DIR/$host/library main='int main(void) {}' used added
  mapfile -t used < <(grep -o 'ex_cubecl_[a-z_]*(' native/ffi/include/ex_cubecl.h | sed 's/^/-Wl,-u,/; s/($//')
  build_library "$host" staticlib,cdylib "" && cc -s -x c - -o "$out/empty" <<<"$main" &&
    cc -s -x c - -x none "${used[@]}" "$out/libex_cubecl.a" -lpthread -ldl -lm -Wl,--gc-sections -o "$out/whole" <<<"$main" ||
    return
  added=$(($(wc -c <"$out/whole") - $(wc -c <"$out/empty")))
  echo "The library adds $added bytes, and the limit is 4000000."
  ((added < 4000000))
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
