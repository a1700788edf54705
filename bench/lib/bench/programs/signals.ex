defmodule Bench.Programs.Signals do
  @moduledoc "Work on sound, pictures, point clouds and tables, with some of its gradients."

  import Bench.Input
  import Nx.Defn

  alias Bench.Programs.Fused

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      fused: [
        unit_normals: [normal({200_000, 3})],
        saturation: [uniform({600, 800, 3}, 0.1, 1)],
        stereo_mix: [integers({960_000, 2}, -30_000..30_000, :s16)],
        zero_crossings: [normal({900, 1024})],
        kernel_density: [normal({3000}, :f64), normal({500}, :f64)],
        chamfer: [normal({1500, 3}), normal({1300, 3})],
        bounding_boxes: [normal({64, 4000, 3})],
        rating_gradient: [normal({3000, 24}), integers({30_000}, 0..2999), normal({30_000, 24})],
        smoothed_loss_gradient: [normal({4, 128, 128, 7}), integers({4, 128, 128}, 0..6)],
        weighted_average: [normal({9, 300, 400}), uniform({9}, 0, 1)],
        outliers: [normal({80_000, 6}, :f64)],
        checksums: [integers({2000, 1500}, 0..255, :u8)]
      ],
      movement: [
        letterbox: [integers({360, 640, 3}, 0..255, :u8)],
        first_hits: [normal({6000, 200})],
        splat: [integers({200_000, 2}, 0..127), normal({200_000, 3})],
        neighbour_features: [normal({8000, 16}), integers({8000, 12}, 0..7999)],
        reverse_cumulative: [normal({40, 500, 30})],
        halve_image: [integers({720, 1280, 3}, 0..255, :u8)],
        time_major: [normal({48, 700, 5}, :f64)],
        add_column: [normal({120_000, 7})]
      ],
      loops: [
        filter_bank: [normal({8000}), uniform({32}, 0.5, 0.9)],
        bouncing: [uniform({800, 3}, 0, 1), normal({800, 3})],
        softmax_descent: [normal({600, 12}), uniform({600, 4}, 0, 1)],
        mean_shift: [normal({300, 2})],
        matrix_powers: [uniform({6, 6}, 0, 0.33), normal({6, 6})]
      ],
      random: [
        jitter: [key(), normal({64, 3, 32, 32})]
      ],
      dense: [
        project_points: [normal({100_000, 4}), normal({4, 3})],
        block_transform: [normal({8100, 8, 8}), weights({8, 8})],
        outer_update: [normal({900, 1100}), normal({900}), normal({1100})],
        quadratic_forms: [normal({20_000, 12}, :f64), weights({12, 12}, :f64)]
      ]
    )
  end

  defn unit_normals(x), do: x / Nx.sqrt(Nx.sum(x * x, axes: [1], keep_axes: true))

  defn saturation(image) do
    value = Nx.reduce_max(image, axes: [2])
    (value - Nx.reduce_min(image, axes: [2])) / value
  end

  defn stereo_mix(samples), do: Nx.mean(samples / 32_768, axes: [1])
  defn zero_crossings(x), do: Nx.sum(x[[.., 1..-1//1]] * x[[.., 0..-2//1]] < 0, axes: [1])

  defn kernel_density(samples, grid) do
    Nx.mean(Nx.exp(-0.5 * (Nx.new_axis(grid, 1) - samples) ** 2), axes: [1])
  end

  defn chamfer(a, b) do
    gaps = Fused.distances(a, b)
    Nx.mean(Nx.reduce_min(gaps, axes: [0])) + Nx.mean(Nx.reduce_min(gaps, axes: [1]))
  end

  defn bounding_boxes(x), do: Nx.reduce_max(x, axes: [1]) - Nx.reduce_min(x, axes: [1])

  defn rating_gradient(users, ids, items) do
    grad(users, &Nx.sum((Nx.sum(Nx.take(&1, ids) * items, axes: [1]) - 1) ** 2))
  end

  defn smoothed_loss_gradient(logits, labels) do
    targets = 0.875 * (Nx.new_axis(labels, 3) == Nx.iota({7})) + 1 / 64
    grad(logits, &Nx.sum(targets * (Nx.logsumexp(&1, axes: [3], keep_axes: true) - &1)))
  end

  defn weighted_average(frames, shares) do
    Nx.sum(frames * Nx.reshape(shares, {9, 1, 1}), axes: [0]) / Nx.sum(shares)
  end

  defn outliers(x) do
    limits = 3 * Nx.standard_deviation(x, axes: [0])
    Nx.any(Nx.abs(x - Nx.mean(x, axes: [0])) > limits, axes: [1])
  end

  defn checksums(bytes), do: rem(Nx.sum(bytes * Nx.iota({1500}, type: :u32), axes: [1]), 65_521)

  defn letterbox(image), do: Nx.pad(image, Nx.u8(114), [{140, 140, 0}, {8, 8, 0}, {0, 0, 0}])
  defn first_hits(x), do: Nx.argmax(x > 2, axis: 1)

  defn splat(cells, colours) do
    Nx.indexed_add(Nx.broadcast(0.0, {128, 128, 3}), cells, colours, axes: [0, 1])
  end

  defn neighbour_features(x, neighbours), do: Nx.reduce_max(Nx.take(x, neighbours), axes: [1])
  defn reverse_cumulative(x), do: Nx.cumulative_sum(x, axis: 1, reverse: true)
  defn halve_image(image), do: Nx.window_max(image, {2, 2, 1}, strides: [2, 2, 1])
  defn time_major(x), do: Nx.transpose(x, axes: [1, 0, 2])
  defn add_column(x), do: Nx.concatenate([Nx.broadcast(1.0, {Nx.axis_size(x, 0), 1}), x], axis: 1)

  defn filter_bank(xs, poles) do
    {energy, _rest} =
      while {energy = 0 * poles, {state = 0 * poles, poles}}, x <- xs do
        state = poles * state + x
        {energy + state * state, {state, poles}}
      end

    energy
  end

  defn bouncing(position, velocity) do
    while {position, velocity}, _step <- 1..200 do
      position = position + velocity / 64
      {position, Nx.select(position < 0 or position > 1, -velocity, velocity)}
    end
  end

  defn softmax_descent(x, targets) do
    {kernel, _data} =
      while {kernel = Nx.broadcast(0.0, {12, 4}), {x, targets}}, _step <- 1..100 do
        errors = Fused.softmax(Nx.dot(x, kernel)) - targets
        {kernel - Nx.dot(x, [0], errors, [0]) / 1024, {x, targets}}
      end

    kernel
  end

  defn mean_shift(points) do
    {modes, _points} =
      while {modes = points, points}, _step <- 1..10 do
        nearness = Nx.exp(-Fused.distances(modes, points))
        {Nx.dot(nearness, points) / Nx.sum(nearness, axes: [1], keep_axes: true), points}
      end

    modes
  end

  defn matrix_powers(a, b) do
    {total, _terms} =
      while {total = b, {a, b}}, _step <- 1..500 do
        {0.5 * Nx.dot(a, total) + b, {a, b}}
      end

    total
  end

  defn jitter(key, images) do
    {gains, key} = Nx.Random.uniform(key, shape: {64, 3, 1, 1})
    {noise, _key} = Nx.Random.uniform(key, shape: Nx.shape(images))
    images * gains + noise
  end

  defn project_points(points, camera) do
    projected = Nx.dot(points, camera)
    projected[[.., 0..1]] / (1 + Nx.abs(projected[[.., 2..2]]))
  end

  defn block_transform(blocks, basis),
    do: blocks |> Nx.dot([1], basis, [0]) |> Nx.dot([1], basis, [0])

  defn outer_update(matrix, u, v), do: Nx.dot(matrix - Nx.outer(u, v), v)
  defn quadratic_forms(x, precision), do: Nx.sum(Nx.dot(x, precision) * x, axes: [1])
end
