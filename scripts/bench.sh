#!/usr/bin/env bash
# Runs what lives in the Mix project bench/, which has Bumblebee, Axon and Scholar.
# bench.sh bench [classes or names] | check [arguments for mix test] | example NAME [arguments]
source "$(dirname "$0")/setup.sh"

# Bumblebee 0.7 needs Nx 0.12, so installed copies of those have a folder of their own.
if [ -d "$cache/libs-0.12" ]; then export ERL_LIBS=${ERL_LIBS:-$cache/libs-0.12}; fi
cd bench
need_mix_project
[ "$nx" != none ] || fail "This needs Nx. $why_no_nx"

has_models() { [ "$nx" = hex ] || on_erl_libs bumblebee; }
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
  example)
    [ -f "../examples/$2.exs" ] || fail "Set NAME to one of:" "$(basename -s .exs ../examples/*.exs | xargs)"
    has_models || fail "The examples need Bumblebee and Axon. $why_no_models"
    mix run "../examples/$2.exs" "${@:3}"
    ;;
esac
