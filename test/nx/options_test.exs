defmodule ExCubecl.OptionsTest do
  # It changes the configuration, and counts the compiles of every process.
  use ExUnit.Case, async: false

  import ExUnit.CaptureLog

  alias ExCubecl.{Backend, Cache, TestDevices}
  alias Nx.Defn.Expr

  @moduletag :capture_log

  setup do
    Cache.clear(Cache.Functions)
    handler = :telemetry_test.attach_event_handlers(self(), [[:ex_cubecl, :compile]])

    on_exit(fn ->
      :telemetry.detach(handler)
      Application.delete_env(:ex_cubecl, :device)
    end)
  end

  defp compiles do
    receive do
      {[_, :compile], _, _, metadata} -> [metadata | compiles()]
    after
      0 -> []
    end
  end

  defp on(device), do: Nx.tensor([1.0, 2.0], backend: {Backend, device: device})

  defp device_of(args, opts) do
    sum = ExCubecl.jit_apply(&Nx.add/2, args, opts)
    assert Nx.to_list(sum) == [2.0, 4.0]
    sum.data.device
  end

  for {:gpu, index} = gpu <- TestDevices.all() do
    @gpu gpu
    @index index

    test "with no device named, a call runs where its arguments are" do
      assert device_of([on(:cpu), on(@gpu)], []) == @gpu
      assert [%{device: @gpu}] = compiles()
      assert device_of([on(:cpu), on(:cpu)], []) == :cpu

      assert [%{changes: ["its arguments went from gpu #{@index} to cpu"]}] ==
               Enum.map(compiles(), &Map.take(&1, [:changes]))

      assert {device_of([on(@gpu), on(@gpu)], []), device_of([on(:cpu), on(:cpu)], [])} ==
               {@gpu, :cpu}

      assert compiles() == []
    end

    test "so do a compiled function, a partition, an explanation and a profile" do
      assert ExCubecl.compile(&Nx.exp/1, [Nx.template({2}, :f32)]).(on(@gpu)).data.device == @gpu
      assert [opts] = ExCubecl.__partitions_options__([])
      assert device_of([on(@gpu), on(@gpu)], opts) == @gpu
      assert ExCubecl.explain(&Nx.exp/1, [on(@gpu)]).device == @gpu
      assert [%{device: @gpu}] = ExCubecl.profile(&Nx.exp/1, [on(@gpu)]).kernels
    end

    test "weights that a serving preallocates stay on their device, unless one is named" do
      for move <- [&Nx.backend_copy/2, &Nx.backend_transfer/2], device <- [:cpu, @gpu] do
        moved = &move.(on(device), Nx.Defn.to_backend([compiler: ExCubecl] ++ &1)).data.device
        assert {moved.([]), moved.(client: :host), moved.(device: @gpu)} == {device, :cpu, @gpu}
        assert move.(on(device), Backend).data.device == :cpu
      end
    end

    test "an option comes before the configuration, and both before the arguments" do
      for opts <- [[device: :cpu], [client: :host, device_id: 3], [device: :cpu, client: :cuda]],
          do: assert(device_of([on(@gpu), on(@gpu)], opts) == :cpu)

      Application.put_env(:ex_cubecl, :device, :cpu)
      assert device_of([on(@gpu), on(@gpu)], []) == :cpu

      for opts <- [[client: :cuda], [client: :rocm, device_id: @index]] do
        assert {:gpu, _index} = device_of([on(:cpu), on(:cpu)], opts)
        assert {:gpu, _index} = Nx.tensor(1, backend: {Backend, opts}).data.device
      end
    end
  end

  test "a GPU that is not there is an error, and so is a client that has no meaning here" do
    args = [on(:cpu), on(:cpu)]
    assert_raise ExCubecl.Error, ~r/GPU/, fn -> device_of(args, client: :cuda, device_id: 99) end

    for {message, opts} <- [
          {~r/:client to be/, client: :tpu},
          {~r/:device_id to be/, client: :cuda, device_id: -1},
          {~r/:cache to be/, cache: 1},
          {~r/:debug to be/, debug: :yes}
        ],
        do: assert_raise(ArgumentError, message, fn -> device_of(args, opts) end)
  end

  test "a near miss of a name raises, even once the function is cached" do
    args = [on(:cpu), on(:cpu)]
    assert device_of(args, batch_keys: [:a], service: 1, cache_key: 2, run_options: []) == :cpu

    for {typo, name} <- [
          devise: :device,
          devices: :device,
          optimise: :optimize,
          percision: :precision,
          hook: :hooks,
          cleint: :client,
          deviceId: :device_id,
          lazy_transfer: :lazy_transfers
        ],
        call <- [
          &device_of(args, &1),
          &ExCubecl.compile(fn x -> x end, [1], &1),
          &ExCubecl.explain(fn x -> x end, [1], &1),
          &Nx.tensor(1, backend: {Backend, &1})
        ] do
      message = "unknown option #{inspect(typo)}. Did you mean #{inspect(name)}?"
      assert_raise ArgumentError, message, fn -> call.([{typo, :gpu}]) end
    end

    assert {:error, "unknown option :precison" <> _} =
             ExCubecl.export(&Nx.exp/1, [1.0], "unwritten", precison: :bf16)

    assert {:error, "unknown option :devise" <> _} = ExCubecl.load("unread", devise: :gpu)
  end

  test "cache: false traces every call, and cached? tells" do
    args = [on(:cpu), on(:cpu)]
    for _call <- 1..2, do: device_of(args, cache: false)
    assert [_, _] = compiles()
    refute ExCubecl.cached?(&Nx.add/2, args)

    for _call <- 1..2, do: device_of(args, cache: "a/path")
    assert ExCubecl.cached?(&Nx.add/2, args)
    assert ExCubecl.cached?(ExCubecl.jit(&Nx.add/2), Enum.map(args, &Nx.to_template/1))
    refute ExCubecl.cached?(&Nx.add/2, args, optimize: false)
    assert [_] = compiles()
  end

  test "debug: true logs each compile and each run" do
    log = capture_log(fn -> for _ <- 1..2, do: device_of([on(:cpu), on(:cpu)], debug: true) end)
    deeds = Regex.scan(~r/ExCubecl (.*) Nx.add\/2 on cpu in/, log, capture: :all_but_first)
    assert deeds == [["traced and compiled"], ["ran"], ["ran"]]
  end

  test "a lazy argument is made once, in a first call too" do
    test = self()
    lazy = fn -> tap(on(:cpu), fn _tensor -> send(test, :made) end) end
    vars = [Expr.parameter(on(:cpu), :root, 0)]

    for _call <- 1..2 do
      ExCubecl.__jit__(&Nx.exp/1, vars, &Nx.exp(hd(&1)), [[lazy]], [])
      assert_received :made
      refute_received :made
    end
  end
end
