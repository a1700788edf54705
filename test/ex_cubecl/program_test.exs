defmodule ExCubecl.ProgramTest do
  use ExUnit.Case, async: true

  import ExCubecl.Programs

  alias ExCubecl.{Error, Program, Recording, Storage, TestDevices}

  for device <- TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag device: device

      test "arguments may be binaries, or references on any device", %{device: device} do
        program = compile(multiply_add(2), device)

        for from <- TestDevices.all() do
          results =
            Program.run(program, [Storage.from_binary(floats([1, 2]), :f32, from), floats([3, 4])])

          assert Enum.map(results, &Storage.to_binary/1) == [floats([4, 10]), floats([14])]
          assert Enum.map(results, &Storage.device/1) == [device, device]
        end
      end

      test "a large binary is read whether or not it is aligned", %{device: device} do
        ones = :binary.copy(floats([1]), 300_000)
        <<_, shifted::binary>> = <<0, ones::binary>>
        program = compile(multiply_add(300_000), device)
        assert [_vector, sum] = Recording.run(program, [ones, shifted])
        assert sum == floats([600_000])
      end

      test "a callback runs in the caller, and its answer is checked", %{device: device} do
        program = compile(callback(1), device)

        ask = fn 7, [input] ->
          send(self(), Storage.to_binary(input))
          [floats([5])]
        end

        assert [result] = Program.run(program, [floats([1])], ask)
        assert Storage.to_binary(result) == floats([10])
        assert_received <<2.0::float-32-native>>

        assert_raise Error, ~r/4 bytes, not 8/, fn ->
          Program.run(program, [floats([1])], fn _, _ -> [floats([1, 2])] end)
        end

        assert catch_throw(Program.run(program, [floats([1])], fn _, _ -> throw(:out) end)) ==
                 :out

        assert_raise Error, ~r/given none/, fn -> Program.run(program, [floats([1])]) end
      end
    end
  end

  test "a donated reference is consumed, but only by a call that is accepted" do
    program = compile(multiply_add(1))
    storage = Storage.from_binary(floats([3]), :f32, :cpu)
    wrong = Storage.from_binary(floats([3]), :s32, :cpu)

    assert_raise Error, "expected argument 1 to be a f32[1], got a s32[1]", fn ->
      Program.run(program, [{:donate, storage}, wrong])
    end

    assert_raise Error, ~r/a list of 2/, fn -> Program.run(program, [{:donate, storage}]) end
    assert [result, _sum] = Program.run(program, [{:donate, storage}, storage])
    assert Storage.to_binary(result) == floats([12])
    assert Storage.deallocate(storage) == :already_deallocated
  end

  describe "a recording" do
    @tag :tmp_dir
    test "compiles again from a file", %{tmp_dir: folder} do
      path = Path.join(folder, "function.graph")
      Recording.write(compile(multiply_add(2)), path)
      program = Recording.load(path, optimize: false)

      assert Recording.run(program, [floats([1, 2]), floats([3, 4])]) == [
               floats([4, 10]),
               floats([14])
             ]

      assert %{inputs: [%{dtype: :f32, shape: [2]}, _], outputs: [_, %{shape: []}]} =
               Program.signature(program)

      assert length(Program.explain(program).kernels) == 3
    end

    test "is refused if damaged, cut short or something else" do
      <<head::binary-12, byte, tail::binary>> = recording = Recording.encode(compile(identity(2)))

      assert_raise Error, ~r/checksum/, fn ->
        Recording.decode(<<head::binary, byte + 1, tail::binary>>)
      end

      assert_raise Error, ~r/not a graph/, fn -> Recording.decode("hello") end

      for size <- 0..(byte_size(recording) - 1) do
        assert_raise Error, fn -> Recording.decode(binary_part(recording, 0, size)) end
      end
    end
  end
end
