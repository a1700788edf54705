defmodule ExCubecl.RewritesTest do
  use ExUnit.Case, async: true

  import Nx.Defn

  defn scramble(x, first, bound) do
    {x, step, _bound} =
      while {x, step = first, bound}, step < bound do
        {x * 31 + step, step + 1, bound}
      end

    {x, step}
  end

  defn fibonacci(pair, trips) do
    {a, b, _step, _trips} =
      while {a = pair, b = pair + 1, step = 0, trips}, step < trips do
        {b, a + b, step + 1, trips}
      end

    {a, b}
  end

  defp assert_as_nx(fun, args) do
    lists = fn results -> results |> Tuple.to_list() |> Enum.map(&Nx.to_flat_list/1) end
    expected = Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator)
    assert lists.(ExCubecl.jit_apply(fun, args)) == lists.(expected)
  end

  test "a counted loop makes exactly its trips, on either side of a whole batch" do
    x = Nx.tensor([1, -2, 3], backend: Nx.BinaryBackend)

    for first <- [-3, 0, 200], trips <- [-1, 0, 1, 63, 64, 65, 130] do
      assert_as_nx(&scramble/3, [x, first, first + trips])
      assert_as_nx(&fibonacci/2, [x, trips])
    end
  end

  test "integer division by a power of two rounds toward zero" do
    for {kind, bits} = type <- [s: 8, u: 8, s: 16, s: 32, u: 32, s: 64, u: 64] do
      least = if kind == :s, do: -(2 ** (bits - 1)), else: 0
      values = [least, least + 1, least + 2 ** bits - 1 | Enum.to_list(max(least, -9)..9)]
      x = Nx.tensor(values, type: type, backend: Nx.BinaryBackend)

      for divisor <- [2, 8, 2 ** (bits - 2)] do
        both = fn x ->
          divisor = Nx.tensor(divisor, type: type)
          {Nx.quotient(x, divisor), Nx.remainder(x, divisor)}
        end

        {quotients, remainders} = ExCubecl.jit_apply(both, [x])
        assert Nx.to_flat_list(quotients) == Enum.map(values, &div(&1, divisor))
        assert Nx.to_flat_list(remainders) == Enum.map(values, &rem(&1, divisor))
      end
    end
  end
end
