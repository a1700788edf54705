package org.excubecl;

import java.nio.ByteBuffer;

/** The JNI glue's methods. They are in Java so that any JDK can test the glue. No array may be null. */
final class Native {
  static {
    System.loadLibrary("ex_cubecl_jni");
  }

  private Native() {}

  static native long load(byte[] utf8Path, int device);

  static native long wrap(ByteBuffer file, int device);

  static native int count(long program, boolean ofOutputs);

  /** The element type, the size in bytes, and then the shape. */
  static native long[] describe(long program, boolean isOutput, int index);

  static native void run(long program, ByteBuffer[] inputs, ByteBuffer[] outputs);

  static native void free(long program);
}
