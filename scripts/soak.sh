#!/usr/bin/env bash
# soak.sh [tag]: the long production tests, or those with the tag `mixed` or `latency`.
source "$(dirname "$0")/setup.sh"

need_mix_project
want_gpu_adapter
[ "$nx" != none ] || fail "The soak tests need Nx. $why_no_nx"

mix test test/nx/production --max-cases 1 --only "${1:-soak}"
