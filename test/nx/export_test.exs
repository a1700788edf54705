defmodule ExCubecl.ExportNxTest do
  use ExUnit.Case, async: true

  import Nx.Defn

  alias ExCubecl.Test.Hooks

  @moduletag :tmp_dir

  defn layer(%{weights: weights, bias: bias}, {x, trips}) do
    {y, _weights, _trips} =
      while {y = Nx.dot(x, weights) + bias, weights, trips}, trips > 0 do
        {Nx.tanh(Nx.dot(y, weights)), weights, trips - 1}
      end

    %{sum: if(Nx.sum(y) > 0, do: Nx.sum(y), else: 0.0), values: y}
  end

  defn(logged(x), do: Hooks.report(x + 1, :loss))

  setup %{tmp_dir: folder}, do: %{path: Path.join(folder, "model.excubecl")}

  defp parameters(backend) do
    weights = Nx.tensor([[0.5, -1.0], [0.25, 2.0]], backend: backend)
    %{weights: weights, bias: Nx.tensor([0.125, 0.5], backend: backend)}
  end

  defp templates, do: {Nx.template({3, 2}, :f32), Nx.template({}, :s32)}

  for device <- ExCubecl.TestDevices.all() do
    test "a file gives what jit does on #{inspect(device)}", %{path: path} do
      device = unquote(device)
      devices = unquote(if device == :cpu, do: [:cpu], else: [:gpu])
      parameters = parameters(Nx.BinaryBackend)
      assert ExCubecl.export(&layer/2, [parameters, templates()], path, devices: devices) == :ok
      assert {:ok, program} = ExCubecl.load(path, device: device)

      for trips <- [0, 3] do
        x = Nx.iota({3, 2}, type: :f32)
        expected = ExCubecl.jit_apply(&layer/2, [parameters, {x, trips}], device: device)
        assert {:ok, [sum, values]} = ExCubecl.run(program, [x, trips])
        assert values.data.device == device
        assert_in_delta Nx.to_number(sum), Nx.to_number(expected.sum), 1.0e-6
        assert Nx.to_number(Nx.all_close(values, expected.values)) == 1
      end
    end
  end

  test "the bytes do not depend on where the weights were", %{path: path} do
    [first, second] =
      for backend <- [Nx.BinaryBackend, ExCubecl.Backend] do
        :ok = ExCubecl.export(&layer/2, [parameters(backend), templates()], path)
        File.read!(path)
      end

    assert first == second
  end

  test "every type goes in, comes out and can be frozen", %{path: path} do
    for type <- ExCubecl.supported_types() do
      tensor = Nx.tensor([1, 0, 1], type: type, backend: Nx.BinaryBackend)
      :ok = ExCubecl.export(&{&1, Nx.reverse(&2)}, [tensor, Nx.to_template(tensor)], path)
      {:ok, program} = ExCubecl.load(path)
      {:ok, results} = ExCubecl.run(program, [tensor])

      assert Enum.map(results, &{&1.type, Nx.to_binary(&1)}) ==
               List.duplicate({type, Nx.to_binary(tensor)}, 2)
    end
  end

  test "a template that is not read is still an input", %{path: path} do
    :ok = ExCubecl.export(fn _unread, x -> x end, List.duplicate(Nx.template({}, :s32), 2), path)
    {:ok, program} = ExCubecl.load(path)
    assert {:ok, [second]} = ExCubecl.run(program, [1, 2])
    assert Nx.to_number(second) == 2
  end

  test "a callback is refused by name", %{path: path} do
    assert {:error, message} = ExCubecl.export(&logged/1, [Nx.template({}, :f32)], path)
    assert message =~ "cannot export the callback loss"
    refute File.exists?(path)
  end

  test "wrong inputs are refused", %{path: path} do
    :ok = ExCubecl.export(&layer/2, [parameters(Nx.BinaryBackend), templates()], path)
    {:ok, program} = ExCubecl.load(path)
    assert ExCubecl.run(program, [1]) == {:error, "expected 2 inputs, got 1"}

    assert ExCubecl.run(program, [Nx.iota({2, 3}, type: :f32), 1]) ==
             {:error, "expected input 0 to be f32[3, 2], got f32[2, 3]"}

    assert {:error, "expected a list of tensors" <> _} = ExCubecl.run(program, Nx.iota({3, 2}))
    assert {:error, "expected a program" <> _} = ExCubecl.run(path, [])
  end
end
