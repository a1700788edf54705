defmodule ExCubecl.FusionTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values
  import Nx.Defn

  defp kernel_count(fun, args, opts \\ []), do: length(ExCubecl.explain(fun, args, opts).kernels)

  # Asserts the values too, and that there was something to fuse.
  defp assert_kernels(count, fun, shapes) do
    args = Enum.with_index(shapes, &noise/2)
    assert_like_nx(fun, args)
    assert kernel_count(fun, args) == count, inspect(ExCubecl.explain(fun, args))
    assert kernel_count(fun, args, optimize: false) > count
    ExCubecl.explain(fun, args)
  end

  defn gelu(x), do: (1 + Nx.erf(x / Nx.sqrt(2))) * x / 2
  defn tanh_gelu(x), do: 0.5 * ((1 + Nx.tanh(0.79788 * (x + 0.044715 * x ** 3.0))) * x)

  test "GELU is one kernel" do
    assert_kernels(1, &gelu/1, [{7, 130}])
    assert_kernels(1, &tanh_gelu/1, [{7, 130}])
  end

  defn softmax(x) do
    exponentials = Nx.exp(x - Nx.reduce_max(x, axes: [-1], keep_axes: true))
    1 / Nx.sum(exponentials, axes: [-1], keep_axes: true) * exponentials
  end

  test "softmax is one kernel" do
    assert_kernels(1, &softmax/1, [{2, 7, 130}])
  end

  defn layer_norm(x, gain, bias) do
    mean = Nx.mean(x, axes: [-1], keep_axes: true)
    variance = Nx.variance(x, axes: [-1], keep_axes: true)
    gain * Nx.rsqrt(variance + 1.0e-5) * (x - mean) + bias
  end

  test "layer norm is one kernel" do
    assert_kernels(1, &layer_norm/3, [{2, 7, 130}, {130}, {130}])
  end

  defn spread_and_total(x) do
    mean = Nx.mean(x, axes: [1], keep_axes: true)
    {Nx.sum((x - mean) ** 2, axes: [1]), Nx.sum(mean)}
  end

  test "a total of the rows' statistics keeps its own kernel, even if it is as long as a row" do
    assert_kernels(2, &spread_and_total/1, [{9, 9}])
  end

  defn adam(weights, gradient, mean, variance) do
    mean = 0.9 * mean + 0.1 * gradient
    variance = 0.999 * Nx.abs(variance) + 0.001 * gradient ** 2
    {weights - 0.01 * (mean / 0.1) / (Nx.sqrt(variance / 0.001) + 1.0e-8), mean, variance}
  end

  test "an Adam update with three outputs is one kernel" do
    assert_kernels(1, &adam/4, List.duplicate({7, 130}, 4))
  end

  defn dense(x, weights, bias), do: Nx.dot(x, [2], weights, [0]) + bias

  test "dense, bias and activation are one kernel" do
    for activation <- [&gelu/1, &Nx.max(&1, 0)],
        do: assert_kernels(1, &activation.(dense(&1, &2, &3)), [{2, 9, 20}, {20, 33}, {33}])
  end

  test "argmax is one kernel" do
    assert_kernels(1, &Nx.argmax(&1, axis: 1), [{7, 130}])
  end

  defn attention(q, k, v, mask) do
    scores = Nx.dot(q, [3], [0, 1], k, [3], [0, 1]) * 0.25 + mask
    Nx.dot(softmax(scores), [3], [0, 1], v, [2], [0, 1])
  end

  test "attention is one kernel, and does not store its scores" do
    heads = {1, 2, 24, 16}
    assert_kernels(1, &attention/4, [heads, heads, heads, {1, 1, 1, 24}])

    long = Nx.template({1, 2, 2048, 16}, :f32)
    explanation = ExCubecl.explain(&attention/4, [long, long, long, Nx.template({2048}, :f32)])
    assert explanation.peak_bytes < 2048 * 2048
  end

  test "rules absorb transposes into a product, and make one of multiply and sum" do
    transposed = &Nx.transpose(Nx.dot(Nx.transpose(&1), Nx.transpose(&2)))
    assert assert_kernels(1, transposed, [{20, 17}, {33, 20}]).rules != []

    summed = &Nx.sum(Nx.multiply(Nx.new_axis(&1, 2), &2), axes: [1])
    assert [%{kind: kind}] = assert_kernels(1, summed, [{32, 40}, {40, 48}]).kernels

    assert [%{kind: ^kind}] =
             ExCubecl.explain(&Nx.dot/2, [noise({32, 40}), noise({40, 48})]).kernels
  end

  test "Threefry is one kernel per draw, after one for the key, and gives Nx's bits" do
    key = Nx.Random.key(42)
    uniform = &Nx.Random.uniform_split(&1, 0.0, 1.0, shape: {1001})
    assert_like_nx(uniform, [key], 0.0)

    for draw <- [&Nx.Random.uniform(&1, shape: {32, 64}), &Nx.Random.normal(&1, shape: {32, 64})] do
      assert_like_nx(draw, [key])
      assert kernel_count(draw, [key]) == 2
    end

    assert kernel_count(&Nx.Random.uniform_split(&1, 0.0, 1.0, shape: {1000}), [key]) == 1
  end
end
