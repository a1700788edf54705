defmodule ExCubecl.ExportTest do
  use ExUnit.Case, async: true

  import ExCubecl.Programs, only: [floats: 1]

  alias ExCubecl.{Export, Program, Recording}

  @moduletag :tmp_dir

  setup %{tmp_dir: folder} do
    vector = {:f32, false, [2]}
    parameters = for index <- 0..1, do: {{:parameter, index}, [], [vector]}
    trace = {[vector, vector], parameters ++ [{{:binary, :subtract}, [0, 1], [vector]}], [2]}
    %{program: Program.compile(trace, :cpu, true), path: Path.join(folder, "difference.excubecl")}
  end

  test "a frozen argument is no input of the file", %{program: program, path: path} do
    assert Export.write(program, [floats([10, 20]), nil], path) == :ok
    assert {:ok, loaded} = ExCubecl.load(path)
    assert [%{dtype: :f32, shape: [2]}] = Program.signature(loaded).inputs
    assert Recording.run(loaded, [floats([1, 2])]) == [floats([9, 18])]
    assert_raise ExCubecl.Error, ~r/has no graph/, fn -> Program.explain(loaded) end
  end

  test "a damaged or missing file is an error", %{program: program, path: path} do
    assert {:error, "cannot read " <> _} = ExCubecl.load(path)
    :ok = Export.write(program, [nil, nil], path)
    File.write!(path, binary_slice(File.read!(path), 0..-2//1))
    assert {:error, message} = ExCubecl.load(path)
    assert message =~ "truncated"
  end

  test "bad arguments are errors", %{program: program, path: path} do
    assert {:error, "expected 2 arguments, got 1"} = Export.write(program, [nil], path)

    assert {:error, "a f32[2] is 8 bytes, not 4"} =
             Export.write(program, [floats([1]), nil], path)

    assert {:error, "expected :cpu or :gpu" <> _} =
             Export.write(program, [nil, nil], path, devices: [:tpu])

    assert {:error, "cannot write " <> _} =
             Export.write(program, [nil, nil], Path.join(path, "inside"))

    assert {:error, "expected :device" <> _} = ExCubecl.load(path, device: :tpu)
  end
end
