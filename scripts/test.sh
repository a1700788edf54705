#!/usr/bin/env bash
# test.sh all|elixir [arguments for mix test]
source "$(dirname "$0")/setup.sh"

need_mix_project
want_gpu_adapter
[ "$nx" != none ] || leave_out "The tests in test/nx. $why_no_nx"

status=0
if [ "$1" = all ]; then
  cargo test --release --workspace --no-fail-fast || status=1
  scripts/test_c.sh || status=1
  export EXCUBECL_C_LIBRARY=$CARGO_TARGET_DIR/release/libex_cubecl.a
fi
mix test "${@:2}" || status=1
if [ "$1" = all ]; then
  echo "The GPU tests again, held to wgpu's portable limits"
  export EXCUBECL_GPU_LIMITS=portable
  cargo test --release --workspace --test random_graphs on_the_gpu || status=1
  [ "$nx" = none ] || mix test test/nx/gpu_test.exs || status=1
fi
exit "$status"
