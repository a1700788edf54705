for {:gpu, _index} = device <- ExCubecl.TestDevices.all() do
  defmodule ExCubecl.GpuHostTest do
    # The counts are the whole node's, so nothing runs beside these tests.
    use ExCubecl.Test.GpuCase

    import Nx.Defn, except: [compile: 2]

    alias ExCubecl.Test.Hooks

    @device device
    @backend {ExCubecl.Backend, device: device}
    @opts [compiler: ExCubecl, device: device]

    defn layers(x, weights) do
      x = Nx.tanh(Nx.dot(x, weights))
      x = Nx.sigmoid(Nx.dot(x, weights))
      Nx.dot(x - Nx.reduce_max(x), weights)
    end

    # As Bumblebee generates: each trip shows a token, and whether it goes on depends on the data.
    # As its logits processors do, it also branches and loops on how far it has come.
    defn collatz(start) do
      {_value, steps, scores} =
        while {value = start, steps = 0, scores = Nx.iota({50_000})}, Nx.any(value != 1) do
          scores = if rem(steps, 3) == 1, do: Nx.cumulative_max(Nx.reverse(scores)), else: scores

          {_at, _steps, scores} =
            while({at = 1, steps, scores}, at * at < steps, do: {at + 1, steps, scores + at})

          value = Nx.select(Nx.remainder(value, 2) == 0, Nx.quotient(value, 2), 3 * value + 1)
          steps = steps + Nx.all(scores >= 0)
          %{value: value, steps: steps} = show(%{value: value, steps: steps})
          {value, steps, scores}
        end

      {steps, Nx.reduce_min(scores)}
    end

    deftransformp(show(data), do: Hooks.named(data, :token, nil))

    # Shapes share shaders, so only a run of ops that no other test has is sure to need a new one.
    defn unusual_layers(x, weights) do
      x
      |> Nx.asinh()
      |> Nx.erf()
      |> layers(weights)
      |> Nx.erf()
      |> Nx.cbrt()
      |> Nx.cumulative_max()
    end

    defn(unusual_sort(x), do: x |> Nx.acosh() |> Nx.sinh() |> Nx.atan() |> Nx.sort(axis: 1))

    test "a compiled function's first call compiles no shader" do
      args = [matrix(), matrix()]
      {compiled, compiling} = counting(fn -> compile(&unusual_layers/2, args) end)
      {_result, calling} = counting(fn -> Nx.to_binary(apply(compiled, args)) end)
      assert {compiling.shaders > 1, calling.shaders} == {true, 0}
    end

    test "a serving's first request compiles no shader", %{test: name} do
      template = Nx.template({2, 5}, :f32)
      build = fn opts -> Nx.Defn.compile(&unusual_sort/1, [template], opts) end

      {_pid, starting} =
        counting(fn ->
          start_supervised!(
            {Nx.Serving, serving: Nx.Serving.new(build, @opts), name: name, batch_size: 2}
          )
        end)

      batch = Nx.Batch.concatenate([Nx.broadcast(1.0, {2, 5})])
      {result, serving} = counting(fn -> Nx.Serving.batched_run(name, batch) end)
      assert Nx.to_flat_list(result) == List.duplicate(0.0, 10)
      assert {starting.shaders > 0, serving.shaders} == {true, 0}
    end

    test "a repeated call makes no bind group, and takes one submission and one wait" do
      args = [Nx.backend_copy(matrix(), Nx.BinaryBackend), matrix()]
      compiled = compile(&layers/2, args)
      call = fn -> Nx.backend_transfer(apply(compiled, args), Nx.BinaryBackend) end
      {first, %{dispatches: dispatches}} = counting(call)
      assert dispatches > 3
      assert {^first, %{bind_groups: 0, submissions: 1, waits: 1}} = counting(call)

      # Each result that is still held takes a new buffer, and only its writer binds that.
      assert {_held, %{bind_groups: groups}} =
               counting(fn -> for _call <- 1..5, do: apply(compiled, args) end)

      assert groups <= 5
    end

    test "eager ops share submissions" do
      x = Nx.broadcast(Nx.tensor(0, backend: @backend), {8})

      add_up = fn -> 1..50 |> Enum.reduce(x, &Nx.add(&2, &1)) |> Nx.sum() |> Nx.to_number() end
      assert add_up.() == 8 * 1275
      assert {_sum, %{submissions: 1, waits: 1}} = counting(add_up)
    end

    test "a loop that streams what it makes waits once a trip" do
      owner = self()
      hook = &send(owner, {Nx.to_number(&1.steps), Nx.to_number(Nx.reduce_max(&1.value))})
      run = Nx.Defn.jit(&collatz/1, [hooks: %{token: hook}] ++ @opts)
      start = Nx.tensor([6, 6], backend: @backend)
      {{steps, least}, counts} = counting(fn -> run.(start) end)

      assert Hooks.reports() == Enum.zip(1..8, [3, 10, 5, 16, 8, 4, 2, 1])

      # One more tests the condition before the first trip.
      assert {Nx.to_number(steps), Nx.to_number(least), counts.waits} == {8, 50_011, 9}
    end

    test "inspecting a tensor reads back only what it shows" do
      # The whole would take three read-backs of 16 MiB.
      x = Nx.iota({10_000_000}, backend: @backend)
      assert {text, %{waits: 1}} = counting(fn -> inspect(x, limit: 3) end)
      assert text =~ ~r/\[0, 1, (2, )?\.\.\.\]/
      assert ExCubecl.Storage.to_binary(x.data.ref, 4 * 9_999_999) == <<9_999_999::32-native>>
    end

    test "with `lazy_transfers: :always`, host weights do not stay on the device" do
      weights = Nx.backend_copy(Nx.divide(Nx.iota({64, 64}), 4096), ExCubecl.Backend)
      cached = fn -> ExCubecl.stats().memory[@device].cached_bytes end

      kept = fn opts ->
        run = Nx.Defn.jit(&Nx.dot(&1, &1), opts ++ @opts)
        [result] = Enum.uniq(for _call <- 1..3, do: Nx.to_binary(run.(weights)))
        {result, cached.()}
      end

      settle()
      before = cached.()
      assert {result, ^before} = kept.(lazy_transfers: :always)
      assert kept.(lazy_transfers: :never) == {result, before + Nx.byte_size(weights)}
      assert_raise ArgumentError, ~r/:lazy_transfers/, fn -> kept.(lazy_transfers: true) end
    end

    test "processes that wait for the GPU hold no scheduler" do
      x = Nx.iota({4}, backend: @backend)
      host = Nx.iota({4}, backend: ExCubecl.Backend)
      [on_gpu, on_cpu] = for device <- [@device, :cpu], do: negation(x, device)

      # Each comes straight back, and has its answer sent.
      for call <- [
            fn -> ExCubecl.Native.storage_to_binary(x.data.ref, 0, nil) end,
            fn -> ExCubecl.Native.storage_copy(x.data.ref, :cpu) end,
            fn -> ExCubecl.Native.storage_copy(host.data.ref, @device) end,
            fn -> ExCubecl.Native.storage_from_binary(<<1>>, :u8, @device) end,
            fn -> ExCubecl.Native.run_start(on_gpu.ref, [host.data.ref], false) end,
            fn -> ExCubecl.Native.run_start(on_cpu.ref, [x.data.ref], false) end
          ] do
        assert {:waiting, tag} = call.()
        assert_receive {^tag, outcome} when not is_exception(outcome), 60_000
      end

      sum = &Nx.to_number(Nx.sum(Nx.add(x, &1)))
      sums = Task.async_stream(1..100, sum, max_concurrency: 100, timeout: :infinity)
      assert Enum.to_list(sums) == for(n <- 1..100, do: {:ok, 6 + 4 * n})
    end

    test "a feature that fails the self-check is logged once, and the GPU works without it" do
      peer = ExCubecl.Peer.start(env: [{~c"EXCUBECL_GPU_DISTRUST", ~c"nans"}])

      script = """
      {:ok, _apps} = Application.ensure_all_started(:ex_unit)
      Logger.configure(level: :notice)

      ExUnit.CaptureLog.with_log(fn ->
        for device <- [:gpu, {:gpu, 0}, :gpu] do
          x = Nx.tensor([:infinity, 2.0], backend: {ExCubecl.Backend, device: device})
          Nx.to_list(Nx.subtract(x, x))
        end
      end)
      """

      {{results, log}, _binding} = ExCubecl.Peer.call(peer, Code, :eval_string, [script])
      assert results == List.duplicate([:nan, 0.0], 3)
      assert [_before, _after] = String.split(log, "left unused: nans")
    end

    defp matrix, do: Nx.divide(Nx.iota({24, 24}, backend: @backend), 576)

    defp compile(fun, args), do: Nx.Defn.compile(fun, Enum.map(args, &Nx.to_template/1), @opts)

    defp negation(x, device), do: ExCubecl.Defn.program(&Nx.negate/1, [x], device: device)

    # Frees what earlier work has dropped, and leaves nothing queued.
    defp settle do
      :erlang.garbage_collect()
      Nx.to_binary(Nx.tensor(0, backend: @backend))
    end

    defp counting(work) do
      counts = fn ->
        Map.put(ExCubecl.stats().gpu, :shaders, ExCubecl.stats().shaders_compiled)
      end

      settle()
      before = counts.()
      result = work.()
      {result, Map.merge(counts.(), before, fn _name, later, earlier -> later - earlier end)}
    end
  end
end
