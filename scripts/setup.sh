# Sourced by the other scripts. Finds or installs what they need.
# Everything installed or built goes under one cache folder, outside the checkout.
# shellcheck shell=bash

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD

cache=${XDG_CACHE_HOME:-$HOME/.cache}/ex_cubecl
mkdir -p "$cache"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
[ "$(locale charmap 2>/dev/null)" = UTF-8 ] || export LC_ALL=C.UTF-8
# Without it, Mesa prints an error each time that Vulkan starts.
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-$cache}

left_out=""
trap '[ -z "$left_out" ] || printf "\nLeft out:\n%s" "$left_out"' EXIT

leave_out() { left_out+="  - $*"$'\n'; }

fail() {
  echo "$*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# Creates the environment $cache/NAME from conda-forge, with whichever client there is.
conda_create() {
  local prefix=$cache/$1 client
  shift
  for client in micromamba mamba conda; do
    if has "$client"; then
      echo "Installing $* from conda-forge into $prefix"
      rm -rf "$prefix"
      "$client" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
      return
    fi
  done
  return 1
}

need_rust() {
  has cargo || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  has cargo || fail "Install Rust $(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml") or later, with rustup."
  has cc || fail "Install a C compiler: build-essential on Debian, or xcode-select --install on macOS."

  # Checkouts share the built dependencies, but cargo tells their own sources apart only by
  # modification time, and would take another checkout's newer build for this one's.
  local last=$CARGO_TARGET_DIR/last-checkout
  if [ -f "$last" ] && [ "$(cat "$last")" != "$root" ]; then
    find "$root/native" -name '*.rs' -exec touch {} +
  fi
  mkdir -p "$CARGO_TARGET_DIR"
  echo "$root" >"$last"
}

elixir_is_recent() {
  [[ $(elixir --version 2>/dev/null) =~ Erlang/OTP\ ([0-9]+).*Elixir\ ([0-9]+)\.([0-9]+) ]] &&
    ((BASH_REMATCH[1] >= 27 && BASH_REMATCH[2] * 100 + BASH_REMATCH[3] >= 117))
}

need_elixir() {
  elixir_is_recent && return
  PATH=$cache/elixir/bin:$PATH
  elixir_is_recent && return
  conda_create elixir elixir=1.19.5 erlang=28 && hash -r && elixir_is_recent && return
  fail "Install Elixir 1.17 or later on Erlang/OTP 27 or later, or install micromamba and run this again."
}

on_erl_libs() {
  local folder IFS=:
  for folder in $ERL_LIBS; do
    compgen -G "$folder/*/ebin/$1.app" >/dev/null && return
  done
  return 1
}

# Sets up the Mix project in the current folder, and sets $nx to installed, hex or none.
need_mix_project() {
  need_rust
  need_elixir
  export ERL_LIBS=${ERL_LIBS:-$cache/libs}
  local log=$cache/hex.log
  if on_erl_libs nx; then
    nx=installed
  elif [ "${EX_CUBECL_NX:-}" != none ] && { mix local.hex --force --if-missing &&
    mix local.rebar --force --if-missing && mix deps.get; } >"$log" 2>&1 </dev/null; then
    nx=hex
  else
    nx=none
    why_no_nx="Nx is not in ERL_LIBS ($ERL_LIBS), and did not come from Hex (see $log)."
    export EX_CUBECL_NX=none
  fi
  # Code compiled for one Nx must not run on another.
  local build
  build=$(echo "$PWD $ERL_LIBS $nx" | cksum)
  export MIX_BUILD_ROOT=${MIX_BUILD_ROOT:-$cache/build/${build%% *}}
}

# Whether the project's dependency of this name is there, after need_mix_project.
has_package() { [ "$nx" = hex ] || on_erl_libs "$1"; }

# Mesa's software Vulkan stands in for a GPU. macOS always has Metal.
want_gpu_adapter() {
  [ "$(uname)" = Linux ] || return 0
  compgen -G '/usr/share/vulkan/icd.d/*.json' >/dev/null && return
  compgen -G '/etc/vulkan/icd.d/*.json' >/dev/null && return
  if [ "$(id -u)" = 0 ] && has apt-get; then
    echo "Installing Mesa's software Vulkan, for the GPU tests"
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --yes --no-install-recommends mesa-vulkan-drivers >/dev/null && return
  fi
  leave_out "The GPU tests: there is no Vulkan driver. On Debian or Ubuntu, install mesa-vulkan-drivers."
}

# Mesa 26, which has matrix units, and Vulkan's validation layer. Sets $vulkan to their folder and $mesa to the
# driver's manifest, or says that they are left out and fails.
want_recent_mesa() {
  [ "$(uname)" = Linux ] || return 1
  vulkan=$cache/vulkan
  local layer=VkLayer_khronos_validation
  if [ ! -f "$vulkan/layers/$layer.json" ]; then
    if ! conda_create vulkan mesa-lavapipe=26 vulkan-validation-layers; then
      leave_out "The GPU tests on Mesa 26 and under the validation layer, which micromamba installs from conda-forge."
      return 1
    fi
    # The layer's own manifest gives no folder for its library.
    mkdir "$vulkan/layers"
    sed "s|\"lib$layer.so\"|\"../lib/lib$layer.so\"|" "$vulkan/share/vulkan/explicit_layer.d/$layer.json" \
      >"$vulkan/layers/$layer.json"
  fi
  mesa=$(echo "$vulkan"/share/vulkan/icd.d/lvp_icd*.json)
}

# The Python packages that the benchmarks and model checks compare with.
need_peers() {
  local peers=$cache/peers requirements=$PWD/peer/requirements.txt
  export BENCH_PYTHON=$peers/bin/python
  cmp -s "$requirements" "$peers/requirements.txt" && return
  [ -x "$BENCH_PYTHON" ] || conda_create peers python=3.12 pip ||
    { python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))' && python3 -m venv "$peers"; } ||
    fail "Install Python 3.12 or later with its venv module, or install micromamba."
  has c++ || fail "Install a C++ compiler for llama.cpp: build-essential on Debian, or xcode-select --install on macOS."
  echo "Installing the peers into $peers. Building llama.cpp takes a few minutes."
  # The package forces this option on, which doubles the build for code that only tools use.
  echo 'set(LLAMA_BUILD_COMMON OFF)' >"$peers/library_only.cmake"
  CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$peers/library_only.cmake" \
    "$BENCH_PYTHON" -m pip install --quiet --requirement "$requirements"
  cp "$requirements" "$peers/requirements.txt"
}
