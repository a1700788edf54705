defmodule ExCubecl.Production.TelemetryTest do
  # A handler sees the events of every process.
  use ExUnit.Case, async: false

  alias ExCubecl.TestDevices

  setup do
    events = for name <- [:compile, :cache_miss, :run, :fallback], do: [:ex_cubecl, name]
    handler = :telemetry_test.attach_event_handlers(self(), events)
    on_exit(fn -> :telemetry.detach(handler) end)
  end

  test "a first call compiles, an equal graph is found, and every call runs" do
    unique = :rand.uniform(2 ** 30)
    add = ExCubecl.jit(&Nx.add(&1, unique))

    add.(1)
    assert_received {[_, :compile], _, %{kernels: 1, duration: _}, %{cached: false, device: :cpu}}
    assert_received {[_, :cache_miss], _, _, _}
    assert_received {[_, :run], _, %{duration: _}, %{device: :cpu}}

    add.(2)
    assert_received {[_, :run], _, _, _}
    refute_received {[_, :compile], _, _, _}

    ExCubecl.jit_apply(fn x -> Nx.add(x, unique) end, [3])
    assert_received {[_, :compile], _, _, %{cached: true}}
    refute_received {[_, :cache_miss], _, _, _}
  end

  for {:gpu, _index} = device <- TestDevices.all() do
    test "a kernel that the GPU cannot run is reported, and gives the right answer" do
      {device, matrix} = {unquote(device), Nx.tensor([[2.0, 0.0], [0.0, 8.0]])}
      factor = &Nx.add(Nx.LinAlg.cholesky(Nx.multiply(&1, 2)), 1)

      result = ExCubecl.jit_apply(factor, [matrix], device: device)
      assert {result.data.device, Nx.to_list(result)} == {device, [[3.0, 1.0], [1.0, 5.0]]}
      assert_received {[_, :fallback], _, _, %{device: ^device, kind: "cholesky", reason: reason}}

      kernels = ExCubecl.explain(factor, [matrix], device: device).kernels
      assert for(%{device: :cpu} = kernel <- kernels, do: kernel.fallback) == [reason]
    end
  end
end
