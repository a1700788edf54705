#!/usr/bin/env bash
# test_c.sh [LIBRARY]. Runs the C, JNI and Swift tests against the static library, by default a
# fresh build with every feature.
source "$(dirname "$0")/setup.sh"

need_rust
library=${1:-$CARGO_TARGET_DIR/release/libex_cubecl.a}
[ $# = 1 ] || cargo build --release --package excubecl-ffi
cargo test --quiet --manifest-path native/ffi/header/Cargo.toml

out=$CARGO_TARGET_DIR/c-tests
kept=(native/runtime/tests/exported_files/version{1,2}.{excubecl,outputs})
flags=(-std=c11 -Wall -Wextra -Werror -g -I native/ffi/include)
if [ "$(uname)" = Darwin ]; then
  libraries=(-framework CoreGraphics -framework Foundation -framework IOKit -framework Metal -framework QuartzCore)
  jni=libex_cubecl_jni.dylib
else
  libraries=(-lpthread -ldl -lm "-Wl,--gc-sections")
  jni=libex_cubecl_jni.so
fi
mkdir -p "$out"

# Drivers are not clean under either checker, so only the CPU tests use one.
if has valgrind; then
  checker=(valgrind --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite)
else
  checker=(env ASAN_OPTIONS=allocator_may_return_null=1)
  sanitizer=-fsanitize=address
fi

has_function() { grep -q "ex_cubecl_$1" "$library"; }

build() { cc "${flags[@]}" ${sanitizer:+"$sanitizer"} "native/ffi/tests/$1.c" "$library" "${libraries[@]}" "${@:2}" -o "$out/$1"; }

on_cpu() {
  echo "C: $1"
  build "$1"
  "${checker[@]}" "$out/$1" "${@:2}"
}

# Where Vulkan's validation layer is installed, whatever it reports is a failure, but for
# this: wgpu always chains a structure of Vulkan 1.2, with no flags set, that older drivers skip.
export VK_LAYER_MESSAGE_ID_FILTER=VUID-VkDescriptorSetLayoutCreateInfo-pNext-pNext
on_gpu() {
  local status=0 layer=""
  echo "C: $1, on a GPU"
  [ ! -f /usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json ] || layer=VK_LAYER_KHRONOS_validation
  ASAN_OPTIONS=detect_leaks=0 VK_INSTANCE_LAYERS=${validate:+$layer} "$out/$1" "${@:2}" >"$out/log" || status=$?
  if [ "$status" = 77 ]; then
    [ -z "${CI:-}" ] || fail "There is no GPU adapter, and CI is set, so the test may not be left out."
    leave_out "The C test of $1 on a GPU: there is no adapter."
    return
  fi
  [ "$status" = 0 ] && [ ! -s "$out/log" ] || fail "$(cat "$out/log") It failed."
}

on_cpu buffers
on_cpu programs "${kept[@]:0:2}"
on_cpu entries "${kept[@]:2}"
if has_function kernel_run; then on_cpu kernels "${kept[@]:0:2}"; fi
if has_function texture_read; then
  on_gpu programs "${kept[@]:0:2}" gpu
  on_gpu entries "${kept[@]:2}" gpu
fi
if has_function kernel_run && has_function gpu_share_vulkan; then
  has_vulkan_headers() { cc -E -include vulkan/vulkan.h -x c /dev/null >/dev/null 2>&1; }
  if ! has_vulkan_headers && [ "$(id -u)" = 0 ] && has apt-get; then
    { apt-get update -qq && apt-get install -qq --yes --no-install-recommends libvulkan-dev; } >/dev/null || true
  fi
  if has_vulkan_headers; then
    build textures -lvulkan
    validate=1 on_gpu textures "${kept[0]}"
  else
    leave_out "The C test of textures. On Debian or Ubuntu, install libvulkan-dev."
  fi
fi

if has javac && java_home=$(java -XshowSettings:properties -version 2>&1 | sed -n 's/^ *java.home = //p') &&
  [ -f "$java_home/include/jni.h" ]; then
  echo "JNI"
  cc "${flags[@]}" -Wno-unused-parameter -shared -fPIC -I "$java_home/include" \
    -I "$java_home/include/$(uname | tr '[:upper:]' '[:lower:]')" mobile/android/ex_cubecl_jni.c "$library" "${libraries[@]}" -o "$out/$jni"
  javac -d "$out/classes" mobile/android/java/org/excubecl/Native.java mobile/android/test/GlueTest.java
  java -Xcheck:jni -Djava.library.path="$out" -cp "$out/classes" org.excubecl.GlueTest "${kept[@]}"
  if has kotlinc; then
    echo "Kotlin"
    kotlinc -Werror -cp "$out/classes" mobile/android/java/org/excubecl/Program.kt mobile/android/test/ProgramTest.kt \
      -include-runtime -d "$out/kotlin.jar"
    java -Djava.library.path="$out" -cp "$out/classes:$out/kotlin.jar" org.excubecl.ProgramTestKt "${kept[@]}"
  else
    leave_out "The test of the Kotlin wrapper over the JNI glue: kotlinc is not installed."
  fi
else
  leave_out "The test of the JNI glue: there is no JDK."
fi

if has swiftc; then
  echo "Swift"
  swift package --package-path mobile/swift --scratch-path "$out/swift" dump-package >/dev/null
  cp native/ffi/include/ex_cubecl.h mobile/swift/module.modulemap "$out"
  swiftc -warnings-as-errors -I "$out" -module-name ExCubecl -emit-module -emit-library -static \
    mobile/swift/Sources/ExCubecl/*.swift -o "$out/libExCubecl.a"
  # As an input, Swift would try to read the newer LLVM bitcode in the library.
  linked=()
  for flag in "$library" "${libraries[@]}"; do linked+=(-Xclang-linker "$flag"); done
  swiftc -warnings-as-errors -I "$out" mobile/swift/test/main.swift "$out/libExCubecl.a" "${linked[@]}" -o "$out/swift-test"
  "$out/swift-test" "${kept[@]}"
else
  leave_out "The test of the Swift wrapper: swiftc is not installed."
fi
