#!/usr/bin/env bash
# Exports SmolLM2, and holds examples/chat_to_c.c to jit's tokens and speed, here and on Arm under emulation.
source "$(dirname "$0")/targets.sh"

need_arm_tools
out=$cache/exported
mkdir -p "$out"

# build_chat TARGET COMPILER CRATE_TYPES
build_chat() {
  build_library "$1" "$3" ""
  "$2" -O2 -Wall -Wextra -Werror -I native/ffi/include examples/chat_to_c.c \
    "$CARGO_TARGET_DIR/$1/library/libex_cubecl.a" -lpthread -ldl -lm -Wl,--gc-sections -o "$out/chat-$1"
}
build_chat "$host" cc staticlib,cdylib
build_chat "$arm_linux" "$arm_cc" staticlib

CARGO_TARGET_DIR=$(dirname "$CARGO_TARGET_DIR") \
  scripts/bench.sh chat "$out/smollm2.excubecl" "$out/chat-$host" "${arm_runner[@]}" "$out/chat-$arm_linux"
