#!/usr/bin/env bash
# Runs what lives in the Mix project bench/, which has Bumblebee, Axon and Scholar.
# bench.sh bench [classes or names] | check [arguments for mix test] | example NAME [arguments]
#        | kit [classes or names] | export | chat FILE PROGRAM COMMAND_ON_ARM | gpu-host
source "$(dirname "$0")/setup.sh"

# Bumblebee 0.7 needs Nx 0.12, so installed copies of those have a folder of their own.
if [ -d "$cache/libs-0.12" ]; then export ERL_LIBS=${ERL_LIBS:-$cache/libs-0.12}; fi
cd bench
need_mix_project
[ "$nx" != none ] || fail "This needs Nx. $why_no_nx"

has_models() { has_package bumblebee; }
why_no_models="ERL_LIBS ($ERL_LIBS) has Nx but not Bumblebee."

# A preset core type would hold NumPy's BLAS back.
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
export HF_HUB_DISABLE_PROGRESS_BARS=1

case $1 in
  bench)
    need_peers
    has_models || leave_out "The models. $why_no_models"
    mix run -e 'Bench.main(System.argv())' -- "${RESULTS:-$cache/bench.md}" "${@:2}"
    ;;
  check)
    has_models || fail "The model checks need Bumblebee. $why_no_models"
    need_peers
    want_gpu_adapter
    mix test "${@:2}"
    ;;
  kit)
    need_peers
    has_models || leave_out "The models. $why_no_models"
    kit=$root/_build/kit
    rm -rf "$kit"
    mkdir -p "$kit/programs" "$kit/peer"
    cp "$root/_build/excubecl" "$kit"
    cp kit.md "$kit/README.md"
    cp peer/{comparison,graph,ops,recorded,tensors,timing}.py "$kit/peer"
    grep -E '^(jax|numpy)' peer/requirements.txt >"$kit/peer/requirements.txt"
    mix run -e 'Bench.Kit.main(System.argv())' -- "$kit/programs" "${@:2}"
    megabytes=$(($(tar -C "$kit" -cf - . | wc -c) / 1000000))
    ((megabytes < 60)) || fail "The kit has $megabytes MB, and must stay under 60."
    echo "$kit has $megabytes MB. Its README.md says what to install and run."
    ;;
  export)
    has_models || fail "This needs Bumblebee. $why_no_models"
    [ "$(uname)" = Linux ] || fail "This needs Linux, whose linker lets it watch allocations."
    need_peers
    want_gpu_adapter
    cargo build --release --manifest-path "$root/Cargo.toml" --package excubecl-ffi
    "$root/scripts/library.sh" c ""
    mkdir -p "$cache/exported"
    # The CPU is timed with the library as apps ship it.
    for runner in "cpu:$root/_build/c/lib" "gpu:$CARGO_TARGET_DIR/release"; do
      cc -O2 -I "$root/native/ffi/include" run_exported.c "${runner#*:}/libex_cubecl.a" -lpthread -ldl -lm \
        -Wl,--gc-sections -Wl,--wrap={malloc,calloc,realloc,posix_memalign,mmap64} -o "$cache/exported/run_on_${runner%%:*}"
    done
    VK_ICD_FILENAMES=none mix run -e 'Bench.Exported.main(System.argv())' -- "$cache/exported"
    ;;
  chat)
    has_models || fail "This needs Bumblebee. $why_no_models"
    need_peers
    mix run -e 'Bench.ExportedChat.main(System.argv())' -- "${@:2}"
    ;;
  gpu-host)
    has_models || fail "This needs Bumblebee. $why_no_models"
    need_peers
    want_gpu_adapter
    # A scheduler that spins while it has nothing to do would count as work.
    elixir --erl '+sbwt none +sbwtdcpu none +sbwtdio none' -S mix run -e 'Bench.GpuHost.main()'
    ;;
  example)
    has_models || fail "This example needs Bumblebee and Axon. $why_no_models"
    mix run "../examples/$2.exs" "${@:3}"
    ;;
esac
