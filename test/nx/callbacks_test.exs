defmodule ExCubecl.CallbacksTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Hooks
  import Nx.Defn

  # The result and the reports, which optimising must not change.
  defp run(fun, args, opts \\ []) do
    [outcome, unfused] =
      for optimize <- [true, false],
          do: {plain(ExCubecl.jit_apply(fun, args, [optimize: optimize] ++ opts)), reports()}

    assert outcome == unfused
    outcome
  end

  describe "hooks" do
    defn ordered(x) do
      _unused = report(x, :unused)
      {second, first} = {report(x + 2, :second), report(x + 1, :first)}
      first * second + report(x, :same) + report(x, :same) + first
    end

    test "fire in the order of operands, once each, and only if used" do
      assert run(&ordered/1, [1]) == {10, first: 2, second: 3, same: 1, same: 1}
    end

    defn counted(n) do
      while {total = 0, n}, n > 0 do
        {total + report(n, :n) + report(Nx.tensor(0), :invariant), n - 1}
      end
    end

    test "fire on every trip of a loop" do
      assert run(&counted/1, [2]) == {{3, 0}, n: 2, invariant: 0, n: 1, invariant: 0}
      assert run(&counted/1, [0]) == {{0, 0}, []}
    end

    defn chosen(x) do
      cond do
        report(x, :first_test) > 1 -> report(x, :big)
        report(x, :second_test) > 0 -> report(x, :small)
        true -> x
      end
    end

    test "fire only in the branch taken, and in predicates that are reached" do
      assert run(&chosen/1, [2]) == {2, first_test: 2, big: 2}
      assert run(&chosen/1, [1]) == {1, first_test: 1, second_test: 1, small: 1}
    end

    defn shared(x, p, q) do
      {inner, _x} = while({i = 0, x}, i < 2, do: {i + report(x, :inner), x})
      seen = report(inner + 1, :outer) * 2
      if(p, do: seen, else: 0) + if(q, do: if(x, do: seen + 1, else: 0), else: 0)
    end

    test "that two conds share fire once if either asks, and else never" do
      reports = [inner: 1, inner: 1, outer: 3]
      assert run(&shared/3, [1, 0, 0]) == {0, []}
      assert run(&shared/3, [1, 1, 0]) == {6, reports}
      assert run(&shared/3, [1, 0, 1]) == {7, reports}
      assert run(&shared/3, [1, 1, 1]) == {13, reports}
    end

    defn inside_and_after(x, p) do
      seen = report(x, :seen)
      if(p, do: seen, else: 0) + seen
    end

    test "that a branch shares with later code fire once" do
      assert run(&inside_and_after/2, [4, 1]) == {8, seen: 4}
      assert run(&inside_and_after/2, [4, 0]) == {4, seen: 4}
    end

    test "get their container, with complex and vectorized tensors" do
      data = %{
        z: Nx.tensor([Complex.new(1, 2)]),
        pair: {Nx.vectorize(Nx.tensor([1, 2]), :batch), 3}
      }

      assert {result, [data: result]} = run(&report(&1, :data), [data])
      assert result == %{z: [Complex.new(1.0, 2.0)], pair: {[1, 2], 3}}

      ExCubecl.jit_apply(&named(&1, :axes, fn data -> send(self(), data) end), [data])
      assert_received %{pair: {%{vectorized_axes: [batch: 2]}, _}}
    end

    test "are looked up by name on each call" do
      fun = &Nx.add(named(&1, :step, nil), report(&1, :other))
      tagged = fn tag -> &send(self(), {tag, plain(&1)}) end

      assert run(fun, [1]) == {2, other: 1}
      assert run(fun, [1], hooks: %{step: tagged.(:a)}) == {2, a: 1, other: 1}
      assert run(fun, [1], hooks: %{step: tagged.(:b)}) == {2, b: 1, other: 1}
      assert run(fun, [1], hooks: %{other: tagged.(:c)}) == {2, c: 1}
    end

    defn snapshots(cache) do
      while cache, i <- 0..2 do
        cache |> Nx.put_slice([i], Nx.tensor([1])) |> named(:cache, nil)
      end
    end

    test "may keep what they are shown, while the loop writes on" do
      ExCubecl.jit_apply(&snapshots/1, [Nx.tensor([0, 0, 0])], hooks: %{cache: &send(self(), &1)})
      assert Enum.map(reports(), &plain/1) == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    end

    test "may raise, throw or exit, and leave the function usable" do
      fun = &ExCubecl.jit_apply(fn x -> named(x, :fail, nil) end, [1], hooks: %{fail: &1})
      assert_raise RuntimeError, "oops", fn -> fun.(fn _ -> raise "oops" end) end
      assert catch_throw(fun.(fn _ -> throw(:ball) end)) == :ball
      assert catch_exit(fun.(fn _ -> exit(:gone) end)) == :gone
      assert plain(fun.(& &1)) == 1
    end

    defn printed(x), do: while(x, x < 2, do: print_value(x, label: "x") + 1)

    test "print_value prints on every trip" do
      output = ExUnit.CaptureIO.capture_io(fn -> ExCubecl.jit_apply(&printed/1, [0]) end)
      assert output =~ ~r/\Ax: #Nx.Tensor<\s+s32\s+0\s+>\s+x: #Nx.Tensor<\s+s32\s+1\s+>\s+\z/
    end
  end

  if function_exported?(Code.ensure_loaded!(Nx.Defn.Kernel), :create_token, 0) do
    defn tokens(x) do
      {token, _} = hook_token(create_token(), x + 1, :first)
      {token, _} = hook_token(token, {x, report(x * 5, :inner)}, :unbound)
      {token, _} = hook_token(token, x + 2, :second)
      attach_token(token, {x, -x})
    end

    test "a token fires its hooks once, oldest first" do
      hooks = Map.new([:first, :second], fn name -> {name, &send(self(), {name, plain(&1)})} end)
      assert run(&tokens/1, [1], hooks: hooks) == {{1, -1}, first: 2, inner: 5, second: 3}
    end
  end

  describe "runtime_call" do
    def swap({a, b}, _opts), do: {ExCubecl.jit(&Nx.add(&1, 1)).(b), Nx.backend_copy(a)}

    defn swapping(a, b) do
      while {a, b}, _i <- 0..2 do
        Nx.runtime_call({a, b}, {a, b}, [], &__MODULE__.swap/2)
      end
    end

    test "runs inside a loop, may call Nx, and may answer on any backend" do
      assert run(&swapping/2, [Nx.tensor([10]), Nx.tensor([20])]) == {{[22], [11]}, []}
    end

    test "gives complex results in a map" do
      output = %{z: Nx.template({1}, :c64)}

      call =
        &Nx.runtime_call(output, &1, [by: 2], fn x, opts -> %{z: Nx.complex(x, opts[:by])} end)

      assert run(&Nx.imag(call.(&1).z), [Nx.tensor([1.0])]) == {[2.0], []}
    end

    test "raises when the result does not fit its template" do
      call = &Nx.runtime_call(&1, &1, [], fn x, _opts -> Nx.as_type(x, :f32) end)

      assert_raise RuntimeError, ~r/match the given output template/, fn ->
        ExCubecl.jit_apply(call, [1])
      end
    end
  end
end
