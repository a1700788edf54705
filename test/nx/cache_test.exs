defmodule ExCubecl.CacheTest do
  # Not async, because the caches are shared, and loading test files reloads modules.
  use ExUnit.Case

  import ExCubecl.Test.Hooks, only: [reports: 0]

  alias ExCubecl.{Backend, Cache}
  alias Nx.Defn.Expr

  setup do
    Cache.clear(Cache.Functions)
    on_exit(fn -> Enum.each([Cache.Functions, Cache.Ops], &Cache.clear/1) end)
  end

  # A function that says when it is traced.
  defp telling(fun \\ &Nx.negate/1) do
    test = self()
    fn x -> tap(fun.(x), fn _ -> send(test, :traced) end) end
  end

  defp count_compiles do
    test = self()
    :telemetry.attach(test, [:ex_cubecl, :compile], &__MODULE__.forward/4, test)
    on_exit(fn -> :telemetry.detach(test) end)
  end

  def forward(_event, _measurements, _metadata, test), do: send(test, :compiled)

  test "a repeated call neither traces nor compiles" do
    count_compiles()
    fun = telling()
    for x <- 1..3, do: assert(Nx.to_number(ExCubecl.jit(fun).(x)) == -x)
    ExCubecl.compile(fun, [0])
    assert reports() == [:traced, :compiled]
  end

  test "stats count a repeated call as a hit" do
    fun = ExCubecl.jit(&Nx.negate/1)
    fun.(1)
    %{cache: %{hits: hits, misses: misses}, traces: %{entries: entries}} = ExCubecl.stats()
    fun.(1)
    assert %{cache: %{misses: ^misses} = cache, traces: %{entries: ^entries}} = ExCubecl.stats()
    assert cache.hits == hits + 1 and entries > 0
  end

  test "one eager program serves every value, constant and start" do
    Cache.clear(Cache.Ops)
    line = Nx.iota({9}, backend: Backend)
    count_compiles()

    for i <- 0..8 do
      assert Nx.to_number(Nx.add(line[i], Nx.tensor(i, type: :bf16, backend: Backend))) == 2 * i
    end

    assert reports() == [:compiled, :compiled, :compiled]
  end

  test "anything that the trace may depend on is in the key" do
    fun = telling(fn _ -> 0 end)
    line = Nx.iota({2})

    calls =
      for(
        arg <- [
          1,
          1.0,
          line,
          Nx.rename(line, [:x]),
          Nx.vectorize(line, :x),
          {1},
          %{a: 1},
          %{b: 1}
        ],
        do: {arg, []}
      ) ++
        [{1, optimize: false}, {1, hooks: %{name: & &1}}]

    for _round <- 1..2, {arg, opts} <- calls, do: ExCubecl.jit_apply(fun, [arg], opts)
    assert length(reports()) == length(calls)
  end

  test "closures differ by what they capture, however large" do
    for captured <- [1, 1.0, 0.0, -0.0] do
      assert Nx.to_number(ExCubecl.jit(fn -> Nx.tensor(captured) end).()) === captured
    end

    last = fn values -> telling(fn _ -> List.last(values) end) end

    for _round <- 1..2, value <- 1..6 do
      fun = last.(Enum.to_list(-50_000..value))
      assert Nx.to_number(ExCubecl.jit(fun).(0)) == value
    end

    assert length(reports()) == 6
  end

  test "a tensor that a closure captures is not kept alive" do
    live_bytes = fn -> ExCubecl.stats().memory.cpu.live_bytes end
    before = live_bytes.()

    for _ <- 1..20 do
      captured = Nx.iota({2 ** 22}, backend: Backend)
      assert Nx.to_number(ExCubecl.jit(&Nx.add(&1, Nx.rank(captured))).(1)) == 2
      :erlang.garbage_collect()
    end

    assert live_bytes.() - before < 10 * 2 ** 24
  end

  test "concurrent first calls trace and compile once" do
    count_compiles()
    fun = ExCubecl.jit(telling(&tap(Nx.negate(&1), fn _ -> Process.sleep(20) end)))
    results = Task.async_stream(1..200, &Nx.to_number(fun.(&1)), max_concurrency: 200)
    assert Enum.to_list(results) == for(x <- 1..200, do: {:ok, -x})
    assert reports() == [:traced, :compiled]
  end

  test "a waiting caller takes over when the first raises or is killed" do
    for stop <- [&send(&1, :raise), &Process.exit(&1, :kill)] do
      {test, key} = {self(), make_ref()}

      blocked = fn ->
        send(test, :building)
        receive do: (:raise -> raise "no")
      end

      first = spawn(fn -> catch_error(Cache.fetch(Cache.Ops, key, blocked)) end)
      assert_receive :building, 5000
      second = Task.async(fn -> Cache.fetch(Cache.Ops, key, fn -> {:built, 0} end) end)
      stop.(first)
      assert Task.await(second) == :built
    end
  end

  defp assert_bounded do
    for name <- [Cache.Functions, Cache.Ops] do
      assert %{entries: entries, bytes: bytes} = Cache.info(name)
      assert entries <= 2048 and bytes <= 128 * 2 ** 20
    end
  end

  defp distinct_closures_and_shapes(count) do
    for i <- 1..count do
      assert Nx.to_number(ExCubecl.jit(&Nx.add(&1, i)).(1)) == i + 1
      assert Nx.size(Nx.iota({rem(i, 317) + 1, div(i, 317) + 1}, backend: Backend)) > 0
    end

    assert_bounded()
  end

  defp capturing_closures(count) do
    for i <- 1..count do
      captured = Nx.from_binary(:binary.copy(<<i::32-native>>, 4 * 2 ** 20), :s32)
      assert Nx.to_number(ExCubecl.jit(&Nx.take(Expr.tensor(captured), &1)).(5)) == i
      assert :erlang.memory(:binary) < 400 * 2 ** 20
    end

    assert_bounded()
  end

  test "many closures and shapes stay bounded", do: distinct_closures_and_shapes(2500)
  test "closures that capture 16 MB stay bounded", do: capturing_closures(30)

  @tag soak: true, timeout: :infinity
  test "100,000 closures and shapes stay bounded", do: distinct_closures_and_shapes(100_000)

  @tag soak: true, timeout: :infinity
  test "1,000 closures that capture 16 MB stay bounded", do: capturing_closures(1000)

  describe "when code is reloaded" do
    defp load(module, value) do
      forms = [
        {:attribute, 1, :module, module},
        {:attribute, 1, :export, [value: 0]},
        {:function, 1, :value, 0, [{:clause, 1, [], [], [{:integer, 1, value}]}]}
      ]

      {:ok, ^module, code} = :compile.forms(forms)
      {:module, ^module} = :code.load_binary(module, ~c"nofile", code)
    end

    test "a function sees its new callee at once" do
      callee = Module.concat(__MODULE__, "Callee")
      fun = ExCubecl.jit(&Nx.add(&1, callee.value()))

      for value <- 1..200 do
        # IEx and Mix unload a module first, and a hot upgrade does not.
        :code.purge(callee)
        if rem(value, 2) == 0, do: :code.delete(callee) && :code.purge(callee)
        load(callee, value)
        assert Nx.to_number(fun.(0)) == value
      end
    end

    test "but not when a module is loaded for the first time" do
      fun = ExCubecl.jit(telling())
      fun.(1)
      load(__MODULE__.Fresh, 1)
      fun.(1)
      assert reports() == [:traced]
    end

    test "ordinary tracing is left alone" do
      for function <- [prepare_loading: 2, finish_loading: 1] do
        assert :erlang.trace_info(Tuple.insert_at(function, 0, :erlang), :all) == {:all, false}
      end
    end
  end
end
