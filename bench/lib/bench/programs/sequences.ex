defmodule Bench.Programs.Sequences do
  @moduledoc "Recurrences, dynamic programming, sampling and work on series."

  import Bench.Input
  import Nx.Defn

  alias Bench.Programs.Fused

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      loops: [
        rnn_outputs: [normal({300, 2, 96}), weights({96, 48}), weights({48, 48})],
        rnn_gradient: [normal({40, 8, 32}), weights({32, 64}), weights({64, 64})],
        discounted_returns: [normal({1000, 256})],
        selective_scan: [uniform({256, 128}, 0, 1), normal({256, 128}), normal({256, 16})],
        hidden_markov: [normal({200, 64}), normal({64, 64})],
        knapsack: [integers({150}, 1..200), integers({150}, 1..1000)],
        periodic_heat: [normal({384, 384})],
        lorenz_ensemble: [normal({3, 1500}, :f64)],
        elimination: [positive_definite({96, 96}, :f64)],
        farthest_points: [normal({4000, 3})],
        bisection: [uniform({20_000}, 1, 9)],
        fourier_sum: [uniform({3000}, 0, 6)]
      ],
      random: [
        price_paths: [key()],
        sample_tokens: [key(), normal({16, 32_000})],
        permutation: [key()]
      ],
      fused: [
        huber_loss: [normal({900, 700}), normal({900, 700})],
        divergence: [normal({700, 1000}), normal({700, 1000})],
        moments: [normal({4000, 150}, :f64)],
        curl: [normal({700, 700}), normal({700, 700})],
        cross_products: [normal({150_000, 3}), normal({150_000, 3})],
        residual_norm: [normal({1500, 1024}, :bf16), normal({1500, 1024}, :bf16)],
        joined_activation: [normal({4, 48, 48, 64}), normal({4, 48, 48, 32})],
        finite_mean: [normal({2000, 400})],
        position_encoding: [uniform({2048}, 0, 8), uniform({256}, 0, 1)]
      ],
      movement: [
        diagonals: [normal({300, 64, 64})],
        lower_triangle: [normal({1100, 1100})],
        sort_by_column: [normal({30_000, 12})],
        interpolate: [normal({5000}), uniform({400_000}, 0, 4998)],
        segment_sums: [normal({20_000, 64}), integers({20_000}, 0..999)],
        column_argmin: [normal({3000, 400})],
        tiles: [normal({70, 90})],
        pad_edges: [normal({8, 3, 224, 224})]
      ]
    )
  end

  defn rnn_outputs(xs, input_kernel, hidden_kernel) do
    {steps, batch, _width} = Nx.shape(xs)
    zeros = Nx.broadcast(0.0, {steps, batch, Nx.axis_size(hidden_kernel, 0)})

    {outputs, _rest} =
      while {outputs = zeros, {hidden = zeros[0], step = 0, input_kernel, hidden_kernel}},
            x <- xs do
        hidden = Nx.tanh(Nx.dot(x, input_kernel) + Nx.dot(hidden, hidden_kernel))
        outputs = Nx.put_slice(outputs, [step, 0, 0], Nx.new_axis(hidden, 0))
        {outputs, {hidden, step + 1, input_kernel, hidden_kernel}}
      end

    outputs
  end

  defn rnn_gradient(xs, input_kernel, hidden_kernel) do
    grad({input_kernel, hidden_kernel}, fn {input_kernel, hidden_kernel} ->
      {hidden, _kernels} =
        while {hidden = Nx.broadcast(0.0, {8, 64}), {input_kernel, hidden_kernel}},
              x <- xs,
              unroll: true do
          hidden = Nx.tanh(Nx.dot(x, input_kernel) + Nx.dot(hidden, hidden_kernel))
          {hidden, {input_kernel, hidden_kernel}}
        end

      Nx.sum(hidden)
    end)
  end

  defn discounted_returns(rewards) do
    {returns, _rest} =
      while {returns = Nx.broadcast(0.0, rewards), {total = 0 * rewards[0], rewards}},
            step <- 999..0//-1 do
        total = rewards[step] + 0.96875 * total
        {Nx.put_slice(returns, [step, 0], Nx.new_axis(total, 0)), {total, rewards}}
      end

    returns
  end

  defn selective_scan(rates, xs, mixes) do
    {outputs, _rest} =
      while {outputs = 0 * xs, {state = Nx.broadcast(0.0, {128, 16}), rates, xs, mixes}},
            step <- 0..255 do
        decay = Nx.exp(-Nx.new_axis(rates[step], 1) * (1 + Nx.iota({16})))
        state = decay * state + Nx.outer(xs[step], mixes[step])
        output = Nx.new_axis(Nx.dot(state, mixes[step]), 0)
        {Nx.put_slice(outputs, [step, 0], output), {state, rates, xs, mixes}}
      end

    outputs
  end

  defn hidden_markov(emissions, transitions) do
    {scores, _transitions} =
      while {scores = emissions[0], transitions}, emission <- emissions do
        {Nx.logsumexp(Nx.new_axis(scores, 1) + transitions, axes: [0]) + emission, transitions}
      end

    scores
  end

  defn knapsack(sizes, values) do
    {best, _items} =
      while {best = Nx.broadcast(0, {5000}), {sizes, values}}, item <- 0..149 do
        left = Nx.iota({5000}) - sizes[item]
        taken = Nx.select(left >= 0, Nx.take(best, Nx.max(left, 0)) + values[item], 0)
        {Nx.max(best, taken), {sizes, values}}
      end

    best
  end

  defn periodic_heat(u) do
    while u, _step <- 1..60 do
      u + (roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1) - 4 * u) / 8
    end
  end

  deftransformp roll(x, shift, axis) do
    {front, back} = Nx.split(x, -shift, axis: axis)
    Nx.concatenate([back, front], axis: axis)
  end

  defn lorenz_ensemble(state) do
    while state, _step <- 1..300 do
      {x, y, z} = {state[0], state[1], state[2]}
      state + Nx.stack([10 * (y - x), x * (28 - z) - y, x * y - 2.5 * z]) / 512
    end
  end

  defn elimination(a) do
    while a, pivot <- 0..95 do
      factors = Nx.select(Nx.iota({96}) > pivot, a[[.., pivot]] / a[pivot][pivot], 0)
      a - Nx.outer(factors, a[pivot])
    end
  end

  defn farthest_points(points) do
    {nearest, _points} =
      while {nearest = Nx.broadcast(1000.0, {4000}), points}, _step <- 1..128 do
        chosen = points[Nx.argmax(nearest)]
        {Nx.min(nearest, Nx.sum((points - chosen) ** 2, axes: [1])), points}
      end

    nearest
  end

  defn bisection(y) do
    {low, _high, _y} =
      while {low = 0 * y, high = y, y}, _step <- 1..24 do
        middle = (low + high) / 2
        is_above = middle * middle * middle + middle > y
        {Nx.select(is_above, low, middle), Nx.select(is_above, middle, high), y}
      end

    low
  end

  defn fourier_sum(x) do
    {total, _x} =
      while {total = 0 * x, x}, k <- 1..200 do
        {total + Nx.sin(k * x) / k, x}
      end

    total
  end

  defn price_paths(key) do
    {steps, _key} = Nx.Random.normal(key, shape: {2000, 250})
    Nx.mean(Nx.max(Nx.exp(Nx.cumulative_sum(steps / 64, axis: 1)) - 1, 0), axes: [0])
  end

  defn sample_tokens(key, logits) do
    {noise, _key} = Nx.Random.gumbel(key, shape: Nx.shape(logits))
    Nx.argmax(logits / 0.75 + noise, axis: 1)
  end

  defn permutation(key) do
    key |> Nx.Random.uniform(shape: {60_000}) |> elem(0) |> Nx.argsort(stable: true)
  end

  defn huber_loss(truth, guess) do
    error = Nx.abs(truth - guess)
    Nx.mean(Nx.select(error < 1, 0.5 * error ** 2, error - 0.5), axes: [1])
  end

  defn divergence(a, b) do
    {p, q} = {Fused.softmax(a), Fused.softmax(b)}
    Nx.sum(p * Nx.log(p / q), axes: [1])
  end

  defn moments(x) do
    centred = x - Nx.mean(x, axes: [1], keep_axes: true)
    variance = Nx.mean(centred ** 2, axes: [1])

    {Nx.mean(centred ** 3, axes: [1]) / variance ** 1.5,
     Nx.mean(centred ** 4, axes: [1]) / variance ** 2}
  end

  defn curl(u, v), do: (roll(v, -1, 1) - roll(v, 1, 1) - (roll(u, -1, 0) - roll(u, 1, 0))) / 2

  defn cross_products(a, b), do: roll(a, -1, 1) * roll(b, 1, 1) - roll(a, 1, 1) * roll(b, -1, 1)

  defn residual_norm(x, update) do
    sum = x + update
    wide = Nx.as_type(sum, :f32)
    scale = Nx.rsqrt(Nx.mean(wide ** 2, axes: [1], keep_axes: true) + 1.0e-6)
    {sum, Nx.as_type(wide * scale, :bf16)}
  end

  defn joined_activation(a, b) do
    x = Nx.concatenate([a, b], axis: 3)
    x * Nx.sigmoid(x)
  end

  defn finite_mean(x) do
    logs = Nx.log(x)

    Nx.sum(Nx.select(Nx.is_nan(logs), 0, logs), axes: [0]) /
      Nx.sum(not Nx.is_nan(logs), axes: [0])
  end

  defn position_encoding(positions, rates) do
    angles = Nx.outer(positions, rates)
    Nx.stack([Nx.sin(angles), Nx.cos(angles)], axis: 2)
  end

  defn diagonals(x), do: Nx.take_diagonal(x)
  defn lower_triangle(x), do: Nx.tril(x)
  defn sort_by_column(x), do: Nx.take(x, Nx.argsort(x[[.., 0]], stable: true))

  defn interpolate(table, at) do
    below = Nx.as_type(at, :s32)
    Nx.take(table, below) + (at - below) * (Nx.take(table, below + 1) - Nx.take(table, below))
  end

  defn segment_sums(x, ids) do
    Nx.indexed_add(Nx.broadcast(0.0, {1000, 64}), Nx.new_axis(ids, 1), x, axes: [0])
  end

  defn column_argmin(x), do: Nx.argmin(x, axis: 0)
  defn tiles(x), do: Nx.tile(x, [12, 10])
  defn pad_edges(x), do: Nx.pad(x, 0, [{0, 0, 0}, {0, 0, 0}, {3, 3, 0}, {3, 3, 0}])
end
