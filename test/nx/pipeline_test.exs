defmodule ExCubecl.ProgramStageTest do
  # The example reads the command line.
  use ExUnit.Case, async: false

  import ExUnit.CaptureIO

  @moduletag :tmp_dir

  @example Path.expand("../../examples/camera_to_model.exs", __DIR__)

  defp load(folder, device) do
    path = Path.join(folder, "model.excubecl")
    inputs = %{gain: Nx.template({}, :f32), x: Nx.template({3}, :f32)}
    scale = fn %{gain: gain, x: x} -> %{scaled: Nx.multiply(x, gain), top: Nx.argmax(x)} end
    entries = [scale: {scale, [inputs]}, negate: {&Nx.negate/1, [inputs.x]}]
    :ok = ExCubecl.export(entries, path, devices: [if(device == :cpu, do: :cpu, else: :gpu)])
    {:ok, program} = ExCubecl.load(path, device: device)
    program
  end

  defp buffer(data, shape, type, device),
    do: elem(ExCubecl.buffer(data, shape, type, device: device), 1)

  defp values(buffer), do: buffer |> ExCubecl.to_tensor() |> elem(1) |> Nx.to_flat_list()

  for device <- ExCubecl.TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag device: device

      test "programs and kernels feed one another", %{tmp_dir: folder, device: device} do
        program = load(folder, device)
        {:ok, negate} = ExCubecl.Export.entry(program, :negate)
        {bytes, gain} = {buffer([1, 9, 4], [3], :u8, device), buffer([2], [], :f32, :cpu)}
        [x, y, z] = for _ <- 1..3, do: buffer([0, 0, 0], [3], :f32, device)
        top = buffer([0], [], :s32, device)

        {:ok, pipeline} = ExCubecl.pipeline()
        :ok = ExCubecl.pipeline_add(pipeline, "cast", [bytes], x)
        :ok = ExCubecl.pipeline_add(pipeline, program, [gain, x], [y, top], entry: :scale)
        :ok = ExCubecl.pipeline_add(pipeline, negate, [y], y)
        :ok = ExCubecl.pipeline_add(pipeline, "elementwise_add", [y, x], z)
        inputs = %{"x" => z, gain: gain}
        :ok = ExCubecl.pipeline_add(pipeline, program, inputs, %{scaled: z}, %{entry: "scale"})

        assert {:ok, [_, _, _, _, _]} = ExCubecl.pipeline_run(pipeline)
        assert Enum.map([y, top, z], &values/1) == [[-2, -18, -8], [1], [-2, -18, -8]]

        :ok = ExCubecl.write(gain, [3])
        assert {:ok, _ids} = ExCubecl.pipeline_submit(pipeline)
        assert values(z) == [-6, -54, -24]
      end

      test "a program may be the only stage", %{tmp_dir: folder, device: device} do
        x = buffer([1, 2, 3], [3], :f32, device)
        {:ok, pipeline} = ExCubecl.pipeline()
        :ok = ExCubecl.pipeline_add(pipeline, load(folder, device), x, x, entry: :negate)
        assert {:ok, [_id]} = ExCubecl.pipeline_run(pipeline)
        assert values(x) == [-1, -2, -3]
      end
    end
  end

  for device <- Enum.take(["cpu", "gpu"], length(ExCubecl.Device.all())) do
    @tag :capture_log
    test "an NV12 frame reaches a classifier's logits on the #{device}" do
      argv = System.argv()
      on_exit(fn -> System.argv(argv) end)
      System.argv(["--device", unquote(device)])
      assert capture_io(fn -> Code.eval_file(@example) end) =~ "agrees with the reference"
    end
  end

  test "a wrong stage is refused by name, and changes nothing", %{tmp_dir: folder} do
    program = load(folder, :cpu)
    {x, gain} = {buffer([1, 2, 3], [3], :f32, :cpu), buffer([2], [], :f32, :cpu)}
    {:ok, pipeline} = ExCubecl.pipeline()
    scale = [entry: :scale]

    for {inputs, outputs, params, expected} <- [
          {[x], [x], [], "choose one of"},
          {[x], [x], [entry: "other"], ~s(no entry "other")},
          {[x], [x], [size: 3], "unknown keys [:size]"},
          {[x], [x, nil], scale, "a buffer for each input of the program (gain, x), got 1"},
          {[gain, x], x, scale, "a buffer for each output of the program (scaled, top), got 1"},
          {[x, gain], [x, nil], scale, ~s(for the input "gain", got f32[3])},
          {[gain, x], [x, gain], scale, ~s(for the output "top")},
          {%{x: x}, %{}, scale, ~s(the input "gain" is missing)},
          {%{x: x, gain: gain}, %{y: x}, scale, ~s(no output "y": expected one of scaled, top)},
          {[gain, :x], [x, nil], scale, "expected a buffer"},
          {7, [x, nil], scale, "inputs as a list or map"}
        ] do
      assert {:error, message} = ExCubecl.pipeline_add(pipeline, program, inputs, outputs, params)
      assert message =~ expected
    end

    assert ExCubecl.pipeline_run(pipeline) == {:ok, []}
  end
end
