#!/usr/bin/env bash
# Installs the committed tree in each way that a user can, outside the checkout, and runs the README's example.
# It builds without the GPU, which changes nothing else about installing and takes far less time. Like any
# project, it takes a library from the user's cache if this commit has been built before.
source "$(dirname "$0")/setup.sh"

need_mix_project
[ "$nx" != none ] || fail "This needs Nx. $why_no_nx"

work=$(mktemp -d)
echo "Working in $work, which stays if a step fails"
unset MIX_BUILD_ROOT CARGO_TARGET_DIR
export MIX_INSTALL_DIR=$work/installs

example=$(sed -n 's/^    iex> //p' README.md)
expected=$(grep -A1 '^    iex> ' README.md | sed -n '$s/^ *//p')
check="($example) == $expected || raise(\"the result is not the README's\"); IO.puts(\"It works.\")"

new_project() {
  cd "$work"
  mix new "$1" >/dev/null
  cd "$1"
  sed -i.original "s|# {:dep_from_git.*|{:ex_cubecl, $2}|" mix.exs
  mkdir config
  printf 'import Config\nconfig :ex_cubecl, gpu: false\n' >config/config.exs
  mix deps.get
  mix run -e "$check"
}

# Fails if cargo built anything under this folder.
took_from_cache() { [ -z "$(find "$1" -name ex_cubecl_cargo)" ] || fail "It built the library again."; }

echo "== A git dependency"
new_project from_git "git: \"file://$root\""

echo "== A second build, in which nothing has changed"
time mix compile

echo "== A release, with no cargo and no Elixir"
MIX_ENV=prod mix release --quiet --path "$work/release"
wc -c "$work"/release/lib/ex_cubecl-*/priv/*
mkdir "$work/bin"
for tool in sh basename cat cut date dd dirname grep od awk readlink sed; do ln -s "$(command -v "$tool")" "$work/bin"; done
env -i LANG=C.UTF-8 PATH="$work/bin" "$work/release/bin/from_git" eval \
  "{:ok, _} = Application.ensure_all_started(:from_git); $check"

if has aarch64-linux-gnu-gcc && [ -d "$(rustc --print target-libdir --target aarch64-unknown-linux-gnu)" ]; then
  echo "== A release for 64-bit Arm, with the variables that Nerves sets"
  CROSSCOMPILE=aarch64-linux-gnu CC=aarch64-linux-gnu-gcc MIX_TARGET=rpi4 MIX_ENV=prod \
    mix release --quiet --path "$work/firmware"
  aarch64-linux-gnu-readelf --file-header "$work"/firmware/lib/ex_cubecl-*/priv/* | grep 'Machine: *AArch64' ||
    fail "The release's library is not for Arm."
else
  leave_out "A release for Arm, which needs aarch64-linux-gnu-gcc and Rust's target aarch64-unknown-linux-gnu."
fi

echo "== A second project"
time new_project second "git: \"file://$root\""
took_from_cache .

echo "== Mix.install"
cd "$work"
time elixir -e "Mix.install([{:ex_cubecl, path: \"from_git/deps/ex_cubecl\"}], config: [ex_cubecl: [gpu: false]])" -e "$check"
took_from_cache "$MIX_INSTALL_DIR"

if mix help hex.build >/dev/null 2>&1; then
  echo "== The Hex package"
  (cd from_git/deps/ex_cubecl && mix hex.build --unpack --output "$work/package")
  for name in nx telemetry; do
    grep -qF "{<<\"name\">>,<<\"$name\">>}" package/hex_metadata.config || fail "The package does not list $name."
  done
  new_project from_package 'path: "../package"'
  took_from_cache .
else
  leave_out "The Hex package: Hex is not installed."
fi
rm -rf "$work"
