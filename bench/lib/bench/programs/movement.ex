defmodule Bench.Programs.Movement do
  @moduledoc "Transposes, gathers, scatters, scans, sorts and pooling."

  import Bench.Input
  import Nx.Defn

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.jitted(:movement, __MODULE__,
      transpose: [normal({2048, 2048})],
      transpose: [normal({301, 517}, :f64)],
      transpose: [normal({1000, 1003}, :bf16)],
      channels_first: [integers({16, 224, 224, 3}, 0..255, :u8)],
      pad_and_join: [normal({1000, 511}), normal({1000, 513})],
      embedding: [normal({8192, 384}), integers({64, 128}, 0..8191)],
      embedding_gradient: [normal({8192, 384}), integers({4096}, 0..8191), normal({4096, 384})],
      histogram: [integers({1_000_000}, 0..255)],
      cumulative_sum: [normal({1024, 1024})],
      cumulative_sum: [integers({1_000_003}, 0..9)],
      sort: [normal({262_144})],
      sort: [integers({1000, 100}, 0..1_000_000)],
      argsort: [normal({50_257})],
      top_k: [normal({32, 50_257})],
      max_pool: [normal({8, 112, 112, 64})],
      average_pool: [normal({32, 28, 28, 32})]
    )
  end

  defn transpose(x), do: Nx.transpose(x)
  defn channels_first(x), do: Nx.transpose(x, axes: [0, 3, 1, 2])

  defn pad_and_join(a, b) do
    [a, Nx.reverse(b, axes: [0])] |> Nx.concatenate(axis: 1) |> Nx.pad(0, [{1, 1, 0}, {1, 1, 0}])
  end

  defn embedding(table, ids), do: Nx.take(table, ids)
  defn embedding_gradient(table, ids, g), do: grad(table, &Nx.sum(Nx.take(&1, ids) * g))

  defn histogram(values) do
    Nx.indexed_add(Nx.broadcast(0, {256}), Nx.new_axis(values, 1), Nx.broadcast(1, values))
  end

  defn cumulative_sum(x), do: Nx.cumulative_sum(x, axis: -1)
  defn sort(x), do: Nx.sort(x, axis: -1)
  defn argsort(x), do: Nx.argsort(x, axis: -1, stable: true)
  defn top_k(x), do: Nx.top_k(x, k: 10)
  defn max_pool(x), do: Nx.window_max(x, {1, 3, 3, 1}, strides: [1, 2, 2, 1])
  defn average_pool(x), do: Nx.window_mean(x, {1, 2, 2, 1}, strides: [1, 2, 2, 1])
end
