#!/usr/bin/env bash
# Runs examples/demo.exs, from its recorded graph where there is no Nx.
source "$(dirname "$0")/setup.sh"

need_mix_project
[ "$nx" != none ] || leave_out "Tracing with Nx, so the demo ran from its recorded graph. $why_no_nx"
mix run examples/demo.exs "$@"
