defmodule ExCubecl.PairsTest do
  @moduledoc "Work on all pairs of points runs in strips, and gives what it gives op by op."
  use ExUnit.Case, async: true

  import Nx.Defn

  setup do
    Nx.default_backend(ExCubecl.Backend)
    :ok
  end

  defnp(offsets(a, b), do: Nx.new_axis(a, 1) - Nx.new_axis(b, 0))
  defnp(distances(a, b), do: Nx.sum(offsets(a, b) ** 2, axes: [2]))

  defn(nearest(a, b), do: Nx.argmin(distances(a, b), axis: 1))
  defn(nearest_by_column(a, b), do: Nx.argmin(distances(a, b), axis: 0))

  defn nearest_by_product(a, b) do
    Nx.argmin(Nx.sum(b * b, axes: [1]) - 2 * Nx.dot(a, [1], b, [1]), axis: 1)
  end

  defn both_ways(a, b) do
    all = distances(a, b)
    {Nx.reduce_min(all, axes: [0]), Nx.reduce_max(all, axes: [1]), Nx.sum(all < 50)}
  end

  defn forces(a, b) do
    pulls = offsets(a, b) * Nx.new_axis(Nx.remainder(distances(a, b), 7), 2)
    {Nx.sum(pulls, axes: [1]), Nx.sum(pulls, axes: [0])}
  end

  defn weighted(a, b) do
    weights = Nx.remainder(distances(a, b), 5)
    {Nx.dot(weights, b), Nx.dot(weights, [0], a, [0])}
  end

  defn moving(a, b) do
    {a, _b} = while({a, b}, _step <- 1..9, do: {Nx.take(b, nearest(a, b)) + 1, b})
    a
  end

  # Small whole numbers, so that sums are exact in any order.
  defp points(count, seed) do
    {points, _key} = Nx.Random.randint(Nx.Random.key(seed), -20, 20, shape: {count, 3})
    Nx.as_type(points, :f32)
  end

  defp bits(tensors) when is_tuple(tensors), do: tensors |> Tuple.to_list() |> Enum.map(&bits/1)
  defp bits(tensor), do: tensor |> Nx.add(0.0) |> Nx.to_flat_list() |> Enum.map(&round/1)

  for name <- ~w(nearest nearest_by_column nearest_by_product both_ways forces weighted moving)a do
    test "#{name}, with rows left over and without" do
      fun = Function.capture(__MODULE__, unquote(name), 2)

      for {rows, columns} <- [{1201, 907}, {1200, 900}] do
        args = [points(rows, 1), points(columns, 2)]
        expected = Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator)
        assert bits(ExCubecl.jit_apply(fun, args)) == bits(expected)
      end
    end

    test "#{name} holds few of 200 million pairs" do
      fun = Function.capture(__MODULE__, unquote(name), 2)
      args = [Nx.template({20_000, 3}, :f32), Nx.template({10_000, 3}, :f32)]
      assert ExCubecl.explain(fun, args).peak_bytes < 32_000_000
    end
  end
end
