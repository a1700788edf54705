defmodule Bench.Programs.Fused do
  @moduledoc "Elementwise and reduction programs."

  import Bench.Input
  import Nx.Defn

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.jitted(:fused, __MODULE__,
      gelu: [normal({65_536})],
      gelu: [normal({4096, 1024})],
      gelu: [normal({1021, 1023}, :bf16)],
      gelu: [normal({500_000}, :f64)],
      adam: [normal({1_000_000}), normal({1_000_000}), normal({1_000_000}), positive({1_000_000})],
      black_scholes: List.duplicate(positive({900_000}), 3),
      hash_integers: [integers({2_000_003}, 0..1_000_000)],
      normalize_image: [integers({8, 224, 224, 3}, 0..255, :u8), positive({3}), positive({3})],
      softmax: [normal({4096, 1024})],
      softmax: [normal({100_000, 10})],
      softmax: [normal({33, 257}, :f64)],
      softmax_gradient: [normal({2048, 1000}), normal({2048, 1000})],
      cross_entropy: [normal({512, 1000}), positive({512, 1000})],
      layer_norm: [normal({4096, 768}), normal({768}), normal({768})],
      layer_norm: [normal({128, 384}), normal({384}), normal({384})],
      layer_norm_gradient: [
        normal({2048, 768}),
        normal({768}),
        normal({768}),
        normal({2048, 768})
      ],
      column_sums: [normal({4096, 1024})],
      column_sums: [integers({100_003, 7}, 0..255, :u8)],
      middle_max: [normal({64, 127, 129})],
      row_argmax: [normal({4096, 1024})],
      variance: [normal({1_000_000}, :f64)],
      distances: [normal({10_000, 64}), normal({8, 64})]
    )
  end

  defp positive(shape), do: uniform(shape, 0.5, 2)

  defn gelu(x), do: (1 + Nx.erf(x / 1.4142135623730951)) * x / 2

  defn adam(weight, gradient, first, second) do
    first = 0.9 * first + 0.1 * gradient
    second = 0.999 * second + 0.001 * gradient * gradient
    {weight - 0.001 * first / (Nx.sqrt(second) + 1.0e-8), first, second}
  end

  defn black_scholes(spot, strike, years) do
    spread = 0.25 * Nx.sqrt(years)
    d = (Nx.log(spot / strike) + 0.0625 * years) / spread
    spot * cdf(d) - strike * Nx.exp(-0.03125 * years) * cdf(d - spread)
  end

  defnp cdf(x), do: 0.5 * (1 + Nx.erf(x * 0.7071067811865476))

  defn hash_integers(x), do: Nx.bitwise_xor(x, x >>> 7) * 40_503 + 12_345 &&& 0xFFFFF

  defn normalize_image(image, mean, deviation), do: (image / 255 - mean) / deviation

  defn softmax(x) do
    exponentials = Nx.exp(below_max(x))
    exponentials / Nx.sum(exponentials, axes: [-1], keep_axes: true)
  end

  defnp below_max(x), do: x - stop_grad(Nx.reduce_max(x, axes: [-1], keep_axes: true))

  defn softmax_gradient(x, g), do: grad(x, &Nx.sum(softmax(&1) * g))

  defn cross_entropy(logits, targets) do
    shifted = below_max(logits)
    log_softmax = shifted - Nx.log(Nx.sum(Nx.exp(shifted), axes: [-1], keep_axes: true))
    -Nx.mean(Nx.sum(log_softmax * targets, axes: [-1]))
  end

  defn layer_norm(x, gain, bias) do
    centred = x - Nx.mean(x, axes: [-1], keep_axes: true)
    variance = Nx.mean(centred ** 2, axes: [-1], keep_axes: true)
    centred * Nx.rsqrt(variance + 1.0e-5) * gain + bias
  end

  defn layer_norm_gradient(x, gain, bias, g) do
    grad({x, gain, bias}, fn {x, gain, bias} -> Nx.sum(layer_norm(x, gain, bias) * g) end)
  end

  defn column_sums(x), do: Nx.sum(x, axes: [0])
  defn middle_max(x), do: Nx.reduce_max(x, axes: [1])
  defn row_argmax(x), do: Nx.argmax(x, axis: 1)
  defn variance(x), do: Nx.variance(x)

  defn distances(points, centres) do
    Nx.sum((Nx.new_axis(points, 1) - Nx.new_axis(centres, 0)) ** 2, axes: [-1])
  end
end
