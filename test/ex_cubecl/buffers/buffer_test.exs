defmodule ExCubecl.BufferTest do
  use ExUnit.Case, async: true

  for device <- ExCubecl.TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag opts: [device: device]

      test "a buffer describes itself and reads back", %{opts: opts} do
        for list <- [[1.0, 2.0, 3.0, 4.0], [1, 2, 3, 4], [[1, 2.0], [3, 4]]] do
          assert {:ok, buffer} = ExCubecl.buffer(list, [4], :f32, opts)
          assert ExCubecl.shape(buffer) == {:ok, [4]}
          assert ExCubecl.dtype(buffer) == {:ok, "f32"}
          assert ExCubecl.size(buffer) == {:ok, 16}

          assert ExCubecl.read(buffer) ==
                   {:ok, for(x <- 1..4, into: <<>>, do: <<x::native-float-32>>)}
        end
      end

      test "numbers and bytes make the same buffer", %{opts: opts} do
        for {type, numbers, bytes} <- [
              {:f64, [0.1], <<0.1::native-float-64>>},
              {:f32, [:neg_infinity], <<0xFF800000::native-32>>},
              {:f16, [1.5], <<1.5::native-float-16>>},
              {"bf16", [-2], <<0xC000::native-16>>},
              {:f8_e4m3fn, [448], <<0x7E>>},
              {{:s, 64}, [-(2 ** 63)], <<2 ** 63::native-64>>},
              {:u64, [2 ** 64 - 1], <<-1::64>>},
              {:s4, [-8], <<-8>>},
              {:c64, [1, 2], <<1.0::native-float-32, 2.0::native-float-32>>}
            ],
            data <- [numbers, bytes] do
          assert {:ok, buffer} = ExCubecl.buffer(data, [], type, opts)
          assert ExCubecl.read(buffer) == {:ok, bytes}
        end
      end

      test "write replaces the contents, unless it is refused", %{opts: opts} do
        {:ok, buffer} = ExCubecl.buffer([1, 2], {2}, :u8, opts)
        assert ExCubecl.write(buffer, [3, 4]) == :ok
        assert {:error, "expected 2 bytes" <> _} = ExCubecl.write(buffer, <<5>>)
        assert ExCubecl.read(buffer) == {:ok, <<3, 4>>}
      end

      test "a buffer may be empty", %{opts: opts} do
        {:ok, empty} = ExCubecl.buffer([], [0, 3], :f32, opts)
        assert {:ok, _id} = ExCubecl.run_kernel("relu", [empty], empty)
        assert ExCubecl.read(empty) == {:ok, <<>>}
      end
    end
  end

  test "bad input says what was expected" do
    for {arguments, expected} <- [
          {[[1, 2, 3], [4], :f32], "4 numbers for f32[4], got: 3"},
          {[<<1, 2, 3>>, [1], :f32], "4 bytes"},
          {[[1], [2 ** 70], :f32], "#{2 ** 70} numbers"},
          {[[1.5], [1], :s32], "an integer from"},
          {[[256], [1], :u8], "an integer from 0 to 255 for u8, got 256"},
          {[<<4>>, [1], :u2], "an integer from 0 to 3"},
          {[["one"], [1], :f32], "a number"},
          {[[[1, 2, 3], [4]], [2, 2], :f32], "nested lists of equal length"},
          {[[1 | 2], [2], :f32], "a proper list"},
          {[:one, [1], :f32], "a list or a binary"},
          {[[1], [-1], :f32], "a shape"},
          {[[1], 1, :f32], "a shape"},
          {[[1], [1], :f128], "one of the types"},
          {[[1], [1], :f32, :cpu], "options"},
          {[[1], [1], :f32, [device: :tpu]], ":device to be"}
        ] do
      assert {:error, message} = apply(ExCubecl, :buffer, arguments)
      assert message =~ "expected " <> expected
    end
  end

  test "only a live buffer is accepted" do
    {{:ok, pipeline}, {:ok, freed}} = {ExCubecl.pipeline(), ExCubecl.buffer([1], [1], :u8)}
    assert ExCubecl.free(freed) == :ok

    for function <- [:shape, :dtype, :size, :read, :free],
        bad <- [make_ref(), 7, pipeline, freed] do
      assert {:error, message} = apply(ExCubecl, function, [bad])
      assert message =~ "buffer"
    end
  end
end
