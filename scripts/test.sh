#!/usr/bin/env bash
# test.sh all|elixir [arguments for mix test]
source "$(dirname "$0")/setup.sh"

need_mix_project
want_gpu_adapter
[ "$nx" != none ] || leave_out "The tests in test/nx. $why_no_nx"

status=0
if [ "$1" = all ]; then
  # The library keeps there each shader that a driver is given.
  export EXCUBECL_GPU_SHADERS=$cache/shaders
  rm -rf "$EXCUBECL_GPU_SHADERS"
  mkdir "$EXCUBECL_GPU_SHADERS"
  cargo test --release --workspace --no-fail-fast || status=1
  scripts/test_c.sh || status=1
  export EXCUBECL_C_LIBRARY=$CARGO_TARGET_DIR/release/libex_cubecl.a
fi
mix test "${@:2}" || status=1
if [ "$1" = all ]; then
  scripts/test_gpu.sh || status=1
  echo "== Every shader of those tests, translated to MSL and HLSL"
  cargo test --release --workspace --test gpu_kernels translation -- --ignored || status=1
fi
exit "$status"
