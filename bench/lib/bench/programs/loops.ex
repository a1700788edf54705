defmodule Bench.Programs.Loops do
  @moduledoc "Loops and random numbers."

  import Bench.Input
  import Nx.Defn

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      loops: [
        relax: [normal({16})],
        collatz: [integers({4099}, 1..10_000)],
        diffuse: [normal({257, 255}, :f64)],
        moving_average: [normal({10_000, 8})],
        lstm: [normal({64, 16, 128}), weights({128, 512}), weights({128, 512})],
        lstm: [normal({200, 1, 16}), weights({16, 128}), weights({32, 128})]
      ],
      random: [
        random_uniform: [key()],
        random_normal: [key()],
        dropout: [key(), normal({127, 513})]
      ]
    )
  end

  defn relax(x) do
    {y, _x, _step} =
      while {y = x, x, step = 0}, step < 100_000 do
        {y * 0.5 + x, x, step + 1}
      end

    y
  end

  defn collatz(start) do
    {_n, steps} =
      while {n = start, steps = Nx.broadcast(0, start)}, Nx.any(n != 1) do
        next = Nx.select(rem(n, 2) == 0, div(n, 2), 3 * n + 1)
        {Nx.select(n == 1, 1, next), steps + (n != 1)}
      end

    steps
  end

  defn diffuse(grid) do
    while u = grid, _step <- 1..100 do
      vertical = u[[0..-3//1, 1..-2//1]] + u[[2..-1//1, 1..-2//1]]
      around = vertical + u[[1..-2//1, 0..-3//1]] + u[[1..-2//1, 2..-1//1]]
      Nx.put_slice(u, [1, 1], 0.25 * around)
    end
  end

  defn moving_average(xs) do
    {means, _mean, _step} =
      while {means = Nx.broadcast(0.0, xs), mean = xs[0], step = 0}, x <- xs do
        mean = 0.75 * mean + 0.25 * x
        {Nx.put_slice(means, [step, 0], Nx.new_axis(mean, 0)), mean, step + 1}
      end

    means
  end

  defn lstm(xs, input_kernel, hidden_kernel) do
    zeros = Nx.broadcast(0.0, {Nx.axis_size(xs, 1), Nx.axis_size(hidden_kernel, 0)})

    {state, _input_kernel, _hidden_kernel} =
      while {{hidden = zeros, cell = zeros}, input_kernel, hidden_kernel}, x <- xs do
        gates = Nx.dot(x, input_kernel) + Nx.dot(hidden, hidden_kernel)

        cell =
          Nx.sigmoid(gate(gates, 1)) * cell + Nx.sigmoid(gate(gates, 0)) * Nx.tanh(gate(gates, 2))

        {{Nx.sigmoid(gate(gates, 3)) * Nx.tanh(cell), cell}, input_kernel, hidden_kernel}
      end

    state
  end

  deftransformp gate(gates, index) do
    width = div(Nx.axis_size(gates, 1), 4)
    Nx.slice_along_axis(gates, index * width, width, axis: 1)
  end

  defn random_uniform(key), do: key |> Nx.Random.uniform(shape: {1000, 1000}) |> elem(0)
  defn random_normal(key), do: key |> Nx.Random.normal(shape: {1000, 1000}) |> elem(0)

  defn dropout(key, x) do
    {draws, _key} = Nx.Random.uniform(key, shape: Nx.shape(x))
    Nx.select(draws < 0.75, x / 0.75, 0)
  end
end
