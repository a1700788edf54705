#!/usr/bin/env bash
# Builds the documentation in doc, and fails on any warning.
source "$(dirname "$0")/setup.sh"

need_mix_project
[ "$nx" != none ] || fail "The documentation needs Nx. $why_no_nx"
has_package ex_doc || fail "The documentation needs ExDoc, and ERL_LIBS ($ERL_LIBS) has Nx but not that."
mix docs --warnings-as-errors --formatter html
