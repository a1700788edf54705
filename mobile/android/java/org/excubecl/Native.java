package org.excubecl;

import java.nio.ByteBuffer;

/**
 * The JNI glue's methods. They are in Java so that any JDK can test the glue. No array may be null, and text is UTF-8.
 */
final class Native {
  static {
    System.loadLibrary("ex_cubecl_jni");
  }

  /** The lists that {@link #name} reads. */
  static final int INPUTS = 0, OUTPUTS = 1, ENTRIES = 2, STATE = 3;

  private Native() {}

  static native long load(byte[] utf8Path, int device);

  static native long wrap(ByteBuffer file, int device);

  static native long entry(long program, byte[] name);

  /** Null after the last. */
  static native byte[] name(long program, int list, int index);

  /** The element type, the size in bytes, and then the shape. */
  static native long[] describe(long program, boolean isOutput, int index);

  static native void run(long program, ByteBuffer[] inputs, ByteBuffer[] outputs);

  /** Each array of names is as long as that of its buffers. The state may be 0. */
  static native void runNamed(
      long program, long state, byte[][] inputNames, ByteBuffer[] inputs, byte[][] outputNames, ByteBuffer[] outputs);

  static native void free(long program);

  static native long newState(long program);

  static native long copyState(long state);

  static native byte[] readState(long state, byte[] name);

  static native void freeState(long state);
}
