#!/usr/bin/env bash
# example.sh NAME [arguments]
source "$(dirname "$0")/setup.sh"

example=examples/$1.exs
[ -f "$example" ] || fail "Set NAME to one of:" "$(basename -s .exs examples/*.exs | xargs)"
if grep -qE '(Axon|Bumblebee)\.' "$example"; then exec scripts/bench.sh example "$@"; fi

need_mix_project
[ "$nx" != none ] || leave_out "Nx, which some examples need. $why_no_nx"
mix run "$example" "${@:2}"
