package org.excubecl;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;

/** GlueTest FILE OUTPUTS FILE OUTPUTS. Runs the kept files of versions 1 and 2 through the JNI glue. */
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
      check(Arrays.equals(Native.name(program, Native.OUTPUTS, 1), utf8("1")));
      check(Native.name(program, Native.OUTPUTS, 2) == null);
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
    runWithState(Native.load(utf8(arguments[2]), 0), Files.readAllBytes(Path.of(arguments[3])));
  }

  private static void runWithState(long model, byte[] expected) {
    long prefill = Native.entry(model, utf8("prefill")), state = Native.newState(model);
    ByteBuffer ids = direct(16).putInt(1).putInt(4).putInt(7).putInt(2), sums = direct(256);
    ByteBuffer[] inputs = {ids, direct(4).putFloat(0.5f)}, outputs = {sums};
    byte[][] inputNames = {utf8("ids"), utf8("gain")}, outputNames = {utf8("sums")};

    ByteBuffer[] misshapen = {ids, ids};
    refused("for gain", () -> Native.runNamed(prefill, state, inputNames, misshapen, outputNames, outputs));
    refused("no output \"ids\"", () -> Native.runNamed(prefill, state, inputNames, inputs, inputNames, outputs));
    refused("cache.offset is missing", () -> Native.runNamed(prefill, 0, inputNames, inputs, outputNames, outputs));
    Native.runNamed(prefill, state, inputNames, inputs, outputNames, outputs);
    check(sums.equals(ByteBuffer.wrap(expected, 0, 256)));
    long copy = Native.copyState(state);
    Native.freeState(state);
    check(Arrays.equals(Native.readState(copy, utf8("cache.offset")), new byte[] {4, 0, 0, 0}));
    refused("it was freed", () -> Native.readState(state, utf8("cache.offset")));
  }

  private static byte[] utf8(String text) {
    return text.getBytes(StandardCharsets.UTF_8);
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
