defmodule Bench.Programs.Learning do
  @moduledoc "Steps of classical learning, optimisers, detection and decoding."

  import Bench.Input
  import Nx.Defn

  alias Bench.Programs.{Dense, Fused}

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      fused: [
        lamb_step: List.duplicate(normal({300, 700}), 2),
        responsibilities: [normal({15_000, 7}, :f64), normal({9, 7}, :f64)],
        dice_loss_gradient: [normal({8, 96, 96, 5}), uniform({8, 96, 96, 5}, 0, 1)],
        decode_boxes: [normal({40_000, 4}), uniform({40_000, 4}, 0, 1)],
        triplet_loss: List.duplicate(normal({256, 128}), 3),
        hamming: [integers({400, 8}, 0..2_000_000, :u32), integers({600, 8}, 0..2_000_000, :u32)],
        local_response: [normal({4, 27, 27, 96})],
        soft_threshold: [normal({3001}, :f64)],
        total_variation_gradient: [normal({3, 400, 300})],
        dequantize: [integers({2048, 32, 32}, -8..7, :s8), normal({2048, 32, 1}, :f16)]
      ],
      movement: [
        confusion_matrix: [integers({300_000}, 0..19), integers({300_000}, 0..19)],
        nucleus: [normal({4, 20_000})],
        reorder_beams: [normal({6, 12, 120, 64}), integers({6}, 0..5)],
        split_heads: [normal({4, 200, 1152})],
        shift_tokens: [integers({64, 2048}, 0..50_000, :s64)],
        resize_rows: [normal({300, 400, 3}), integers({450}, 0..299), integers({600}, 0..399)],
        min_filter: [normal({16, 20_000}, :f64)],
        column_medians: [normal({2001, 60})]
      ],
      loops: [
        smoothing: [normal({3000, 24}, :f64)],
        resonator: [normal({20_000})],
        factorize: [uniform({120, 90}, 0, 1), uniform({120, 8}, 0, 1), uniform({8, 90}, 0, 1)],
        value_iteration: [uniform({4, 100, 100}, 0, 0.02), normal({4, 100})],
        greatest_divisors: List.duplicate(integers({10_000}, 1..1_000_000), 2)
      ],
      random: [
        coin_flips: [key()]
      ],
      dense: [
        gram_matrices: [normal({4, 3136, 64})],
        pointwise_gradient: [normal({6272, 24}), weights({24, 144}), normal({6272, 144})],
        attention_gradient: List.duplicate(normal({16, 128, 48}), 3),
        bilinear: [normal({200, 40}), weights({40, 40, 30}), normal({200, 40})]
      ]
    )
  end

  defn lamb_step(weight, gradient) do
    step = gradient / (Nx.abs(gradient) + 1.0e-6) + weight / 64
    weight - step * Nx.sqrt(Nx.sum(weight ** 2) / Nx.sum(step ** 2)) / 128
  end

  defn responsibilities(x, means), do: Fused.softmax(-0.5 * Fused.distances(x, means))

  defn dice_loss_gradient(logits, truth) do
    grad(logits, fn logits ->
      p = Nx.sigmoid(logits)
      -Nx.sum(Nx.sum(p * truth, axes: [1, 2]) / Nx.sum(p + truth, axes: [1, 2]))
    end)
  end

  defn decode_boxes(offsets, anchors) do
    centre = anchors[[.., 0..1]] + offsets[[.., 0..1]] * anchors[[.., 2..3]]
    half = anchors[[.., 2..3]] * Nx.exp(offsets[[.., 2..3]]) / 2
    Nx.clip(Nx.concatenate([centre - half, centre + half], axis: 1), 0, 1)
  end

  defn triplet_loss(anchor, near, far) do
    gap = Nx.sum((anchor - near) ** 2, axes: [1]) - Nx.sum((anchor - far) ** 2, axes: [1])
    Nx.mean(Nx.max(gap + 1, 0))
  end

  defn hamming(a, b) do
    Nx.new_axis(a, 1) |> Nx.bitwise_xor(b) |> Nx.population_count() |> Nx.sum(axes: [2])
  end

  defn local_response(x) do
    x / (2 + Nx.window_sum(x ** 2, {1, 1, 1, 5}, padding: :same) / 64) ** 0.75
  end

  defn soft_threshold(x), do: Nx.sign(x) * Nx.max(Nx.abs(x) - 0.5, 0)

  defn total_variation_gradient(x) do
    grad(x, &(Nx.sum(Nx.diff(&1, axis: 1) ** 2) + Nx.sum(Nx.diff(&1, axis: 2) ** 2)))
  end

  defn dequantize(codes, scales), do: Nx.as_type(codes, :f16) * scales

  defn confusion_matrix(truth, guess) do
    pairs = Nx.stack([truth, guess], axis: 1)
    Nx.indexed_add(Nx.broadcast(0, {20, 20}), pairs, Nx.broadcast(1, truth))
  end

  defn nucleus(logits) do
    logits |> Nx.sort(axis: 1, direction: :desc) |> Fused.softmax() |> Nx.cumulative_sum(axis: 1)
  end

  defn reorder_beams(cache, order), do: Nx.take(cache, order)

  defn split_heads(x) do
    heads = x |> Nx.reshape({4, 200, 3, 6, 64}) |> Nx.transpose(axes: [2, 0, 3, 1, 4])
    {heads[0], heads[1], heads[2]}
  end

  defn shift_tokens(ids), do: Nx.pad(ids, 2, [{0, 0, 0}, {1, -1, 0}])
  defn resize_rows(x, rows, columns), do: x |> Nx.take(rows) |> Nx.take(columns, axis: 1)
  defn min_filter(x), do: Nx.window_min(x, {1, 9}, padding: :same)
  defn column_medians(x), do: Nx.median(x, axis: 0)

  # Holt's method, with a level and a trend.
  defn smoothing(xs) do
    {levels, _rest} =
      while {levels = 0 * xs, {level = xs[0], trend = 0 * xs[0], step = 0}}, x <- xs do
        next = 0.25 * x + 0.75 * (level + trend)
        trend = 0.125 * (next - level) + 0.875 * trend
        {Nx.put_slice(levels, [step, 0], Nx.new_axis(next, 0)), {next, trend, step + 1}}
      end

    levels
  end

  defn resonator(xs) do
    {ys, _rest} =
      while {ys = 0 * xs, {last = 0.0, before = 0.0, step = 0}}, x <- xs do
        y = x + 1.25 * last - 0.5 * before
        {Nx.put_slice(ys, [step], Nx.new_axis(y, 0)), {y, last, step + 1}}
      end

    ys
  end

  defn factorize(x, w, h) do
    {w, h, _x} =
      while {w, h, x}, _step <- 1..40 do
        h = h * Nx.dot(w, [0], x, [0]) / Nx.dot(Nx.dot(w, [0], w, [0]), h)
        {w * Nx.dot(x, [1], h, [1]) / Nx.dot(w, Nx.dot(h, [1], h, [1])), h, x}
      end

    {w, h}
  end

  defn value_iteration(transitions, rewards) do
    {values, _model} =
      while {values = rewards[0], {transitions, rewards}}, _step <- 1..100 do
        next = Nx.reduce_max(rewards + 0.875 * Nx.dot(transitions, values), axes: [0])
        {next, {transitions, rewards}}
      end

    values
  end

  defn greatest_divisors(a, b) do
    {a, _b} =
      while {a, b}, Nx.any(b != 0) do
        {Nx.select(b == 0, a, b), rem(a, Nx.max(b, 1))}
      end

    a
  end

  defn coin_flips(key) do
    {draws, _key} = Nx.Random.uniform(key, shape: {300, 777})
    Nx.sum(draws < 0.5, axes: [1])
  end

  defn gram_matrices(x), do: Nx.dot(x, [1], [0], x, [1], [0]) / Nx.axis_size(x, 1)

  defn pointwise_gradient(x, kernel, g) do
    grad({x, kernel}, fn {x, kernel} -> Nx.sum(Nx.min(Nx.max(Nx.dot(x, kernel), 0), 6) * g) end)
  end

  defn attention_gradient(q, k, v) do
    grad({q, k, v}, fn {q, k, v} -> Nx.sum(Dense.attention(q, k, v) ** 2) end)
  end

  defn bilinear(a, kernel, b), do: Nx.dot(Nx.dot(a, [1], kernel, [0]), [1], [0], b, [1], [0])
end
