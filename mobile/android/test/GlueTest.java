package org.excubecl;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;

/** GlueTest FILE OUTPUTS. Runs the kept version 1 file through the JNI glue. */
final class GlueTest {
  public static void main(String[] arguments) throws Exception {
    ByteBuffer ids = direct(32), x = direct(512), y = direct(512), order = direct(40);
    for (int at = 0; at < 8; at++) ids.putInt(at * 3 % 10);
    for (int at = 0; at < 128; at++) x.putFloat((at % 7 - 3) / 4f);
    ByteBuffer[] inputs = {ids, x}, outputs = {y, order};
    ByteBuffer expected = ByteBuffer.wrap(Files.readAllBytes(Path.of(arguments[1]))).order(ByteOrder.LITTLE_ENDIAN);

    long loaded = Native.load(arguments[0].getBytes(StandardCharsets.UTF_8), 0), wrapped;
    try (FileChannel file = FileChannel.open(Path.of(arguments[0]))) {
      wrapped = Native.wrap(file.map(FileChannel.MapMode.READ_ONLY, 0, file.size()), 0);
    }
    // Only the glue holds the mapping now.
    System.gc();
    for (long program : new long[] {loaded, wrapped}) {
      check(Native.count(program, true) == 2);
      check(Arrays.equals(Native.describe(program, false, 1), new long[] {0, 512, 8, 16}));
      y.putFloat(0, -1);
      Native.run(program, inputs, outputs);
      for (int at = 0; at < 512; at += 4) check(Math.abs(y.getFloat(at) - expected.getFloat(at)) <= 1e-5);
      for (int at = 0; at < 40; at += 4) check(order.getInt(at) == expected.getInt(512 + at));

      refused("direct", () -> Native.run(program, new ByteBuffer[] {ids, ByteBuffer.allocate(512)}, outputs));
      refused("direct", () -> Native.run(program, new ByteBuffer[] {ids, null}, outputs));
      refused("capacity", () -> Native.run(program, inputs, new ByteBuffer[] {y, direct(39)}));
      refused("expected 2 inputs", () -> Native.run(program, new ByteBuffer[] {ids}, outputs));
      Native.free(program);
      refused("it was freed", () -> Native.run(program, inputs, outputs));
    }
    refused("cannot read ????", () -> Native.load("\ud83d\ude00".getBytes(StandardCharsets.UTF_8), 0));
    refused("not a file exported", () -> Native.wrap(direct(100), 0));
  }

  private static ByteBuffer direct(int size) {
    return ByteBuffer.allocateDirect(size).order(ByteOrder.nativeOrder());
  }

  private static void check(boolean holds) {
    if (!holds) throw new AssertionError();
  }

  private static void refused(String words, Runnable call) {
    try {
      call.run();
    } catch (IllegalArgumentException | IllegalStateException error) {
      if (error.getMessage().contains(words)) return;
      throw error;
    }
    throw new AssertionError("not refused: " + words);
  }
}
