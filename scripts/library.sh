#!/usr/bin/env bash
# library.sh c|android|xcframework FEATURES. Builds the C library as apps ship it.
source "$(dirname "$0")/targets.sh"

features=${2:-}
include=native/ffi/include

c() {
  local out=_build/c
  build_library "$host" staticlib,cdylib "$features"
  mkdir -p "$out/include" "$out/lib"
  cp "$include/ex_cubecl.h" "$out/include"
  find "$CARGO_TARGET_DIR/$host/library" -maxdepth 1 -name '*ex_cubecl.*' ! -name '*.d' -exec cp {} "$out/lib" \;
  echo "The header and the libraries are in $out"
}

android() {
  local out=_build/android abi target
  local tools=("${ANDROID_NDK_HOME:-}"/toolchains/llvm/prebuilt/*/bin)
  [ -d "${tools[0]}" ] || fail "Set ANDROID_NDK_HOME to the Android NDK's folder."
  for abi in arm64-v8a:aarch64 x86_64:x86_64; do
    target=${abi#*:}-linux-android
    build_library "$target" staticlib "$features"
    mkdir -p "$out/jniLibs/${abi%:*}"
    # Android 15 needs libraries that load with pages of 16 KiB. CubeCL turns on wgpu's OpenGL, which calls libandroid.
    "${tools[0]}/clang" --target="${target}24" -O2 -fPIC -shared -s -I "$include" mobile/android/ex_cubecl_jni.c \
      "$CARGO_TARGET_DIR/$target/library/libex_cubecl.a" -landroid -ldl -llog -lm \
      -Wl,--no-undefined,--gc-sections,--exclude-libs,ALL,-z,max-page-size=16384 \
      -o "$out/jniLibs/${abi%:*}/libex_cubecl_jni.so"
  done
  cp -R mobile/android/java "$out"
  echo "Copy $out/java and $out/jniLibs into the app's src/main"
}

xcframework() {
  local out=mobile/swift/CExCubecl.xcframework headers=$CARGO_TARGET_DIR/headers target slices=()
  has xcodebuild || fail "This needs a Mac with Xcode."
  # A folder of its own keeps the module map from clashing with another framework's.
  mkdir -p "$headers/CExCubecl"
  cp "$include/ex_cubecl.h" mobile/swift/module.modulemap "$headers/CExCubecl"
  for target in aarch64-apple-ios aarch64-apple-ios-sim aarch64-apple-darwin; do
    IPHONEOS_DEPLOYMENT_TARGET=14.0 MACOSX_DEPLOYMENT_TARGET=11.0 build_library "$target" staticlib "$features"
    slices+=(-library "$CARGO_TARGET_DIR/$target/library/libex_cubecl.a" -headers "$headers")
  done
  rm -rf "$out"
  xcodebuild -create-xcframework "${slices[@]}" -output "$out"
  echo "Add mobile/swift to the app as a local package"
}

"$1"
