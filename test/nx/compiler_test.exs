defmodule ExCubecl.CompilerTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values

  alias ExCubecl.{Backend, Error, Program, Recording}
  alias Nx.Defn.Expr

  describe "arguments and results" do
    test "keep their containers, names and vectorized axes" do
      batch = Nx.vectorize(Nx.rename(noise({2, 3}), [:batch, :x]), :batch)
      fun = fn %{a: a, rest: {b, {}}} -> {%{sum: Nx.add(a, b), same: a}, {Nx.sum(a), a}} end
      assert_like_nx(fun, [%{a: batch, rest: {noise({3}), {}}}])
    end

    test "may be numbers, constants or nothing" do
      assert ExCubecl.jit(fn -> {} end).() == {}
      assert {%{data: %Backend{}} = one, two} = ExCubecl.jit(&{1, &1}).(2.0)
      assert {elements(one), elements(two)} == {[1], [2.0]}
    end

    test "are read only if they are used" do
      template = Nx.template({2}, :f32)
      assert elements(ExCubecl.jit(fn _unused, x -> Nx.negate(x) end).(template, 1)) == [-1]
    end

    test "may not be expressions" do
      assert_raise ArgumentError, ~r/cannot pass a tensor expression/, fn ->
        ExCubecl.jit(&Nx.exp/1).(Expr.tensor(1.0))
      end
    end
  end

  if function_exported?(Code.ensure_loaded!(Nx), :donatable, 1) do
    describe "donation" do
      test "frees the argument, and leaves its copies as they were" do
        cache = Nx.iota({100_000}, backend: Backend)
        copy = Nx.backend_copy(cache, Backend)
        updated = ExCubecl.jit(&Nx.put_slice(&1, [0], Nx.tensor([7]))).(Nx.donatable(cache))

        refute Nx.donatable?(updated)
        assert {Nx.to_number(updated[0]), Nx.to_number(copy[0])} == {7, 0}
        assert_raise Error, ~r/donated/, fn -> Nx.to_binary(cache) end
      end

      test "allows the same tensor to be passed again" do
        for order <- [& &1, &Enum.reverse/1], mark <- [& &1, &Nx.donatable/1] do
          x = Nx.tensor([1, 2], backend: Backend)

          assert elements(ExCubecl.jit_apply(&Nx.add/2, order.([Nx.donatable(x), mark.(x)]))) == [
                   2,
                   4
                 ]
        end
      end

      test "does not apply to eager ops" do
        x = Nx.donatable(Nx.tensor([0, 2], backend: Backend))
        assert {elements(Nx.logical_not(x)), elements(x)} == {[1, 0], [0, 2]}
      end
    end
  end

  describe "options" do
    test "of other compilers are ignored, and bad values of ours raise" do
      assert elements(ExCubecl.jit(&Nx.negate/1, client: :host).(1)) == [-1]
      assert_raise ArgumentError, ~r/:optimize/, fn -> ExCubecl.jit(& &1, optimize: 1).(1) end
      assert_raise ArgumentError, ~r/:device/, fn -> ExCubecl.jit(& &1, device: :tpu).(1) end
    end

    test "give the backend and the partitions" do
      assert Nx.Defn.to_backend(compiler: ExCubecl, device: :cpu) == {Backend, device: :cpu}
      assert [_, _] = ExCubecl.__partitions_options__(max_concurrency: 2)
    end
  end

  test "a compiled function serves many processes" do
    double = ExCubecl.compile(&Nx.multiply(&1, 2), [Nx.template({}, :s32)])
    results = Task.async_stream(1..200, &Nx.to_number(double.(&1)), max_concurrency: 200)
    assert Enum.to_list(results) == for(x <- 1..200, do: {:ok, 2 * x})
  end

  test "a serving batches through it" do
    serving = Nx.Serving.jit(&Nx.multiply(&1, 2), compiler: ExCubecl)
    start_supervised!({Nx.Serving, serving: serving, name: __MODULE__.Serving, batch_timeout: 1})
    batch = Nx.Batch.stack([Nx.tensor([1], backend: Backend), Nx.tensor([2])])
    assert elements(Nx.Serving.batched_run(__MODULE__.Serving, batch)) == [2, 4]
  end

  test "profile runs the function" do
    assert %ExCubecl.Profile{kernels: [_]} =
             ExCubecl.profile(&Nx.exp(Nx.negate(&1)), [noise({9})])
  end

  @tag :tmp_dir
  test "a recording takes every argument, in order", %{tmp_dir: folder} do
    path = Path.join(folder, "subtract.graph")

    Recording.record(
      fn a, {_unused, b} -> Nx.subtract(b, a) end,
      [Nx.u8(0), {0.0, Nx.u8(0)}],
      path
    )

    assert Recording.run(Recording.load(path), [<<1>>, <<0::32>>, <<5>>]) == [<<4>>]
  end

  describe "limits" do
    defp nested(x, 0), do: Nx.add(x, 1)

    defp nested(x, depth) do
      context = {:while, make_ref()}

      {i, state} =
        parameters = {Expr.parameter(context, {:s, 32}, {}, 0), Expr.parameter(x, context, 1)}

      # The count is data, so that no loop unrolls.
      body = {Nx.add(i, Nx.max(state, 1)), nested(state, depth - 1)}
      elem(Expr.while({Expr.tensor(0), x}, x.data.context, parameters, Nx.less(i, 1), body), 1)
    end

    test "100 loops nest, and 129 raise" do
      assert elements(ExCubecl.jit(&nested(&1, 100)).(0)) == [1]

      assert_raise Error, ~r/while nests more than 128/, fn ->
        ExCubecl.jit(&nested(&1, 129)).(0)
      end
    end

    test "a chain of 200,000 ops runs" do
      chain = &Enum.reduce(1..100_000, &1, fn _, x -> Nx.subtract(Nx.abs(x), &2) end)
      assert elements(ExCubecl.jit(chain).(300_000, 1)) == [200_000]
    end

    test "5,000 arguments run" do
      arguments = List.to_tuple(Enum.to_list(1..5000))
      sum = &{Enum.reduce(Tuple.to_list(&1), fn a, b -> Nx.add(a, b) end), Nx.stack(&1)}
      assert {total, stacked} = ExCubecl.jit(sum).(arguments)
      assert {elements(total), elements(stacked)} == {[12_502_500], Tuple.to_list(arguments)}
    end

    test "a value that is shared at every level is traced once" do
      doubling = &Enum.reduce(1..200, &1, fn _, x -> Nx.max(Nx.negate(x), x) end)
      assert elements(ExCubecl.jit(doubling).(-3)) == [3]
    end

    test "a terabyte or an overflowing shape raises, and names the op" do
      one = Nx.tensor(1.0, backend: Backend)

      for shape <- [{500_000, 500_000}, {2 ** 40, 2 ** 40}],
          broadcast <- [&Nx.broadcast(&1, shape), ExCubecl.jit(&Nx.broadcast(&1, shape))] do
        message = ~r/broadcast\(f32\[\]\) -> f32\[\d+.*too large/
        assert_raise Error, message, fn -> broadcast.(one) end
      end

      assert_raise Error, ~r/overflowing/, fn -> Nx.broadcast(one, {2 ** 70}) end
    end

    test "a malformed trace raises" do
      vector = {:f32, false, [3]}
      parameter = {{:parameter, 0}, [], [vector]}

      for {nodes, message} <- [
            {:nodes, ~r/expected a trace/},
            {[{:nonsense, [], [vector]}], ~r/node 0 of the trace is malformed/},
            {[parameter, {{:unary, :exp}, [1], [vector]}], ~r/exp reads a value/},
            {[parameter, {{:binary, :add}, [0], [vector]}], ~r/add\(f32\[3\]\).*do not fit/},
            {[parameter, {{:transpose, [4]}, [0], [vector]}], ~r/cannot transpose f32\[3\]/},
            {[parameter, {{:parameter, 9}, [], [vector]}], ~r/parameter/},
            {[parameter], ~r/no value/}
          ] do
        assert_raise Error, message, fn -> Program.compile({[vector], nodes, [1]}, :cpu, true) end
      end
    end
  end
end
