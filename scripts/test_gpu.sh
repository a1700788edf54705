#!/usr/bin/env bash
# The GPU tests again, under other limits, drivers and subgroup sizes than the machine's own.
source "$(dirname "$0")/setup.sh"

need_mix_project
want_gpu_adapter

kernels() { cargo test --release --workspace --test gpu_kernels -- "$@"; }
programs() {
  cargo test --release --workspace --test random_graphs --test gpu_loops on_the_gpu &&
    { [ "$nx" = none ] || mix test test/nx/gpu_test.exs; }
}

# Runs a command under Vulkan's validation layer, and fails if that says anything but that it is active.
validated() {
  local log=$cache/validation.log active=WARNING-CreateInstance-status-message status=0
  # The one message that is muted is about naga's strides on shared arrays. wgpu mutes it too, as its issue 7696.
  VK_LAYER_PATH=$vulkan/layers VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation \
    VK_LAYER_VALIDATE_SYNC=1 VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC=1 \
    VK_LAYER_CHECK_SHADERS_CACHING=0 VK_LAYER_REPORT_FLAGS=error,warn,info \
    VK_LAYER_MESSAGE_ID_FILTER=VUID-StandaloneSpirv-None-10684 "$@" >"$log" 2>&1 || status=1
  if ! grep -aq "$active" "$log"; then
    echo "The validation layer did not load." >>"$log"
    status=1
  fi
  if grep -a 'Validation [A-Za-z ]*: \[' "$log" | grep -av "$active"; then status=1; fi
  if [ "$status" = 0 ]; then grep -aE '^test result|[0-9]+ (tests?,|passed)' "$log" || true; else cat "$log"; fi
  return "$status"
}

failed=""
check() {
  echo "== The GPU tests: $1"
  "${@:2}" || failed+=$'\n'"  $1"
}

EXCUBECL_GPU_LIMITS=portable check "programs, held to wgpu's portable limits" programs

if want_recent_mesa; then
  # Every loader knows the older name, which the newer would override.
  unset VK_DRIVER_FILES
  export VK_ICD_FILENAMES=$mesa
  # A subgroup of llvmpipe is one vector of 32-bit lanes. Its matrix units work only in subgroups of 8.
  LP_NATIVE_VECTOR_WIDTH=128 EXCUBECL_TEST_STRICT_SHADERS=1 \
    check "kernels on Mesa 26, in subgroups of 4, with indices checked and shared memory spoilt" \
    kernels fused:: narrow:: products:: quantized:: routines:: shapes:: self_check
  LP_NATIVE_VECTOR_WIDTH=512 check "reductions on Mesa 26, in subgroups of 16" kernels fused:: self_check
  export LP_NATIVE_VECTOR_WIDTH=256 EXCUBECL_GPU_EMULATED_UNITS=1
  check "kernels on Mesa 26, in subgroups of 8, validated" validated kernels
  check "programs on Mesa 26, in subgroups of 8, validated" validated programs
fi

[ -z "$failed" ] || fail "These GPU tests failed:$failed"
