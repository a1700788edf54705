defmodule Bench.Programs.Analysis do
  @moduledoc "Statistics, images and signals, as users of Scholar, NxImage and NxSignal write them."

  import Bench.Input
  import Nx.Defn

  alias Bench.Programs.Fused

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      fused: [
        r_squared: [normal({400_000}, :f64), normal({400_000}, :f64)],
        entropy: [uniform({3000, 100}, 0.001, 1)],
        alpha_blend: [uniform({540, 960, 4}, 0, 1), uniform({540, 960, 3}, 0, 1)],
        chirp: [uniform({480_000}, 0, 2)],
        box_overlaps: [uniform({700, 4}, 0, 1), uniform({900, 4}, 0, 1)],
        bucketize: [normal({200_000}), normal({15})],
        channel_means: [integers({16, 256, 256, 3}, 0..255, :u8)],
        complex_product: List.duplicate(normal({200_000}, :f64), 2),
        gaussian_log_likelihood: [normal({20_000, 16}, :f64), normal({5, 16}, :f64)],
        polynomial: [normal({700_001}, :f64)],
        time_of_day: [integers({500_000}, 0..2_000_000_000, :s64)],
        confusion_counts: [integers({1_000_000}, 0..1, :u8), integers({1_000_000}, 0..1, :u8)],
        power_spectrum: [normal({600, 513}), normal({600, 513})],
        haversine: [uniform({250_000, 2}, -1, 1), uniform({250_000, 2}, -1, 1)],
        min_max_scale: [normal({100_000, 5})],
        accuracy: [normal({30_000, 10}), integers({30_000}, 0..9)],
        brighten: [integers({1080, 1920, 3}, 0..255, :u8)],
        manhattan: [normal({600, 20}), normal({500, 20})],
        grayscale: [integers({720, 1280, 3}, 0..255, :u8)],
        standardize: [normal({50_000, 13}, :f64)],
        cosine_rows: [normal({9000, 300}), normal({9000, 300})]
      ],
      movement: [
        crop_flip: [normal({64, 40, 40, 3})],
        running_peak: [normal({64, 16_000})],
        ranks: [normal({300, 2000}, :f64)],
        integral_image: [integers({720, 1280}, 0..255)],
        median_rows: [normal({20_000, 9})],
        rotate_image: [integers({720, 1280, 3}, 0..255, :u8)],
        differences: [normal({1000, 1001}, :f64)],
        nearest_five: [normal({2000, 500})],
        frames: [normal({160_000})],
        swap_channels: [integers({1080, 1920, 3}, 0..255, :u8)],
        lookup_table: [normal({256}), integers({1000, 1000}, 0..255, :u8)],
        dilate: [integers({900, 1200}, 0..255, :u8)],
        subsample: [normal({1024, 1024})],
        mirror: [integers({720, 1280, 3}, 0..255, :u8)],
        class_sums: [normal({60_000, 8}), integers({60_000}, 0..49)],
        shuffle_rows: [normal({100_000, 6}, :f64), integers({100_000}, 0..99_999)],
        interleave: [normal({300_000}), normal({300_000})],
        upsample: [normal({180, 320, 3})],
        rolling_mean: [normal({400_000})],
        running_totals: [normal({20_000, 30}, :f64)]
      ],
      loops: [
        logistic_descent: [normal({500, 20}), uniform({500}, 0, 1)],
        k_means: [normal({5000, 12}, :f64), normal({6, 12}, :f64)]
      ],
      dense: [
        mel_bands: [uniform({3000, 201}, 0, 1), uniform({80, 201}, 0, 1)],
        rbf_kernel: [normal({700, 30}, :f64), normal({900, 30}, :f64)],
        colour_matrix: [normal({480, 640, 3}), normal({3, 3})],
        covariance: [normal({30_000, 40})],
        fir_filter: [normal({4, 1, 48_000}), normal({1, 1, 63})]
      ]
    )
  end

  defn grayscale(image), do: Nx.sum(image * Nx.tensor([0.299, 0.587, 0.114]), axes: [-1])
  defn standardize(x), do: (x - Nx.mean(x, axes: [0])) / Nx.standard_deviation(x, axes: [0])

  defn cosine_rows(a, b) do
    Nx.sum(a * b, axes: [1]) / Nx.sqrt(Nx.sum(a * a, axes: [1]) * Nx.sum(b * b, axes: [1]))
  end

  defn upsample(image) do
    {height, width, channels} = Nx.shape(image)

    image
    |> Nx.broadcast({height, 2, width, 2, channels}, axes: [0, 2, 4])
    |> Nx.reshape({2 * height, 2 * width, channels})
  end

  defn rolling_mean(x), do: Nx.window_mean(x, {20})
  defn running_totals(x), do: Nx.cumulative_sum(x, axis: 0)

  defn k_means(points, centres) do
    {centres, _points} =
      while {centres, points}, _step <- 1..20 do
        nearest = Nx.argmin(Fused.distances(points, centres), axis: 1, keep_axis: true)
        members = nearest == Nx.iota({1, Nx.axis_size(centres, 0)})
        counts = members |> Nx.sum(axes: [0]) |> Nx.max(1) |> Nx.new_axis(1)
        {Nx.dot(members, [0], points, [0]) / counts, points}
      end

    centres
  end

  defn covariance(x) do
    centred = x - Nx.mean(x, axes: [0])
    Nx.dot(centred, [0], centred, [0]) / (Nx.axis_size(x, 0) - 1)
  end

  defn fir_filter(signal, taps), do: Nx.conv(signal, taps)

  defn haversine(from, to) do
    halves = Nx.sin((to - from) / 2) ** 2
    spread = Nx.cos(from[[.., 0]]) * Nx.cos(to[[.., 0]]) * halves[[.., 1]]
    12_742 * Nx.asin(Nx.sqrt(halves[[.., 0]] + spread))
  end

  defn min_max_scale(x) do
    least = Nx.reduce_min(x, axes: [0])
    (x - least) / (Nx.reduce_max(x, axes: [0]) - least)
  end

  defn accuracy(scores, labels), do: Nx.mean(Nx.argmax(scores, axis: 1) == labels)
  defn brighten(image), do: Nx.as_type(Nx.clip(image * 1.25 + 8, 0, 255), :u8)
  defn manhattan(a, b), do: Nx.sum(Nx.abs(Nx.new_axis(a, 1) - Nx.new_axis(b, 0)), axes: [2])
  defn mirror(image), do: Nx.reverse(image, axes: [1])

  defn class_sums(x, labels) do
    Nx.indexed_add(Nx.broadcast(0.0, {50, 8}), Nx.new_axis(labels, 1), x, axes: [0])
  end

  defn shuffle_rows(x, order), do: Nx.take(x, order)
  defn interleave(left, right), do: Nx.stack([left, right], axis: 1)

  defn logistic_descent(x, y) do
    {weights, _x, _y} =
      while {weights = Nx.broadcast(0.0, x[0]), x, y}, _step <- 1..300 do
        {weights - Nx.dot(Nx.sigmoid(Nx.dot(x, weights)) - y, x) / 512, x, y}
      end

    weights
  end

  defn gaussian_log_likelihood(x, means) do
    Nx.logsumexp(-0.5 * Fused.distances(x, means), axes: [1])
  end

  defn polynomial(x), do: (((0.25 * x - 1.5) * x + 2) * x - 0.5) * x + 3
  defn time_of_day(seconds), do: {div(rem(seconds, 86_400), 3600), rem(div(seconds, 60), 60)}

  defn confusion_counts(truth, guess) do
    {Nx.sum(truth and guess), Nx.sum(truth > guess), Nx.sum(truth < guess)}
  end

  defn power_spectrum(re, im), do: 10 * Nx.log10(Nx.abs(Nx.complex(re, im)) ** 2 + 1.0e-10)

  defn frames(signal) do
    Nx.take(signal, 160 * Nx.iota({998, 400}, axis: 0) + Nx.iota({998, 400}, axis: 1))
  end

  defn swap_channels(image), do: Nx.reverse(image, axes: [2])
  defn lookup_table(table, image), do: Nx.take(table, image)
  defn dilate(image), do: Nx.window_max(image, {3, 3})
  defn subsample(x), do: x[[0..-1//2, 0..-1//2]]
  defn colour_matrix(image, matrix), do: Nx.dot(image, matrix)

  defn box_overlaps(a, b) do
    {a, b} = {Nx.new_axis(a, 1), Nx.new_axis(b, 0)}
    low = Nx.max(a[[.., .., 0..1]], b[[.., .., 0..1]])
    high = Nx.min(a[[.., .., 2..3]], b[[.., .., 2..3]])
    Nx.product(Nx.max(high - low, 0), axes: [2])
  end

  defn bucketize(x, edges), do: Nx.sum(Nx.new_axis(x, 1) >= edges, axes: [1])
  defn channel_means(images), do: Nx.mean(images, axes: [1, 2])

  defn complex_product(re, im) do
    z = Nx.complex(re, im)
    z * Nx.conjugate(z + 1) * z
  end

  defn integral_image(x), do: x |> Nx.cumulative_sum(axis: 0) |> Nx.cumulative_sum(axis: 1)
  defn median_rows(x), do: Nx.median(x, axis: 1)
  defn rotate_image(image), do: image |> Nx.transpose(axes: [1, 0, 2]) |> Nx.reverse(axes: [1])
  defn differences(x), do: Nx.diff(x, order: 2, axis: 1)
  defn nearest_five(distances), do: elem(Nx.top_k(-distances, k: 5), 1)

  defn rbf_kernel(a, b) do
    sizes = Nx.sum(a * a, axes: [1], keep_axes: true) + Nx.sum(b * b, axes: [1])
    Nx.exp((2 * Nx.dot(a, [1], b, [1]) - sizes) / 32)
  end

  defn r_squared(truth, guess) do
    1 - Nx.sum((truth - guess) ** 2) / Nx.sum((truth - Nx.mean(truth)) ** 2)
  end

  defn entropy(weights) do
    p = weights / Nx.sum(weights, axes: [1], keep_axes: true)
    -Nx.sum(p * Nx.log(p), axes: [1])
  end

  defn alpha_blend(top, bottom) do
    alpha = top[[.., .., 3..3]]
    alpha * top[[.., .., 0..2]] + (1 - alpha) * bottom
  end

  defn chirp(t), do: Nx.exp(-t) * Nx.cos(t * (8 + 4 * t))
  defn crop_flip(images), do: Nx.reverse(images[[.., 4..35, 2..33]], axes: [2])
  defn running_peak(x), do: Nx.cumulative_max(Nx.abs(x), axis: 1)
  defn ranks(x), do: x |> Nx.argsort(axis: 1) |> Nx.argsort(axis: 1)
  defn mel_bands(power, filters), do: Nx.log(Nx.dot(power, [1], filters, [1]))
end
