#!/usr/bin/env bash
# Runs every linter, and fails if any of them does.
source "$(dirname "$0")/setup.sh"

need_mix_project
[ "$nx" != none ] || leave_out "Compiler warnings and Dialyzer for the modules that need Nx. $why_no_nx"

failed=""
check() {
  echo "== $*"
  "$@" || failed+=$'\n'"  $*"
}

check cargo fmt --all --check
check cargo clippy --workspace --all-targets -- -D warnings
check cargo clippy --package excubecl-ffi --no-default-features -- -D warnings
check mix format --check-formatted
check mix compile --force --warnings-as-errors
check env MIX_ENV=test mix compile --force --warnings-as-errors
if has_package credo; then
  check mix credo --strict
else
  leave_out "Credo, which is not installed."
fi
if [ "$nx" != none ] && has_package ex_doc; then
  check scripts/docs.sh
else
  leave_out "The documentation, which needs Nx and ExDoc."
fi
check mix run --no-start scripts/dialyzer.exs "$cache"

[ -z "$failed" ] || fail "These checks failed:$failed"
