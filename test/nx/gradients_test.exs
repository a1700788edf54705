defmodule ExCubecl.GradientsTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values
  import Nx.Defn

  # The value, and the gradient of a loss in which every element has its own weight.
  defp assert_gradients(fun, shapes, tolerance \\ 1.0e-5) do
    loss = fn args ->
      result = apply(fun, Tuple.to_list(args))
      Nx.sum(Nx.multiply(result, Nx.cos(Nx.iota(result.shape))))
    end

    args = shapes |> Enum.with_index(&noise/2) |> List.to_tuple()
    both = &{apply(fun, Tuple.to_list(&1)), Nx.Defn.grad(&1, loss)}
    expected = Nx.Defn.jit_apply(both, [args], compiler: Nx.Defn.Evaluator)

    for optimize <- [true, false],
        do:
          assert_close(ExCubecl.jit_apply(both, [args], optimize: optimize), expected, tolerance)
  end

  channels_last = [
    input_permutation: [0, 3, 1, 2],
    kernel_permutation: [3, 2, 0, 1],
    output_permutation: [0, 3, 1, 2]
  ]

  for {name, input, kernel, opts} <- [
        {"plain", {2, 3, 6, 5}, {4, 3, 3, 2}, []},
        {"same padding", {2, 3, 6, 5}, {4, 3, 3, 3}, padding: :same},
        {"uneven padding", {1, 2, 5, 5}, {3, 2, 2, 3}, padding: [{2, 0}, {1, 3}]},
        {"negative padding", {1, 2, 7, 7}, {3, 2, 2, 2}, padding: [{-1, 1}, {0, -2}]},
        {"strides that leave a remainder", {2, 2, 8, 7}, {3, 2, 3, 2}, strides: [2, 3]},
        {"input dilation", {1, 2, 4, 3}, {3, 2, 3, 2},
         input_dilation: [2, 3], padding: [{1, 1}, {2, 0}]},
        {"kernel dilation", {1, 2, 8, 7}, {3, 2, 3, 2}, kernel_dilation: [2, 3], strides: [1, 2]},
        {"feature groups", {2, 4, 5, 5}, {6, 2, 2, 2}, feature_group_size: 2},
        {"depthwise", {2, 3, 5, 5}, {3, 1, 3, 3}, feature_group_size: 3, padding: :same},
        {"batch groups", {4, 2, 5, 5}, {6, 2, 2, 2}, batch_group_size: 2},
        {"channels last", {2, 7, 6, 3}, {3, 3, 3, 5},
         [strides: 2, padding: :same] ++ channels_last},
        {"pointwise", {2, 4, 4, 9}, {1, 1, 9, 17}, channels_last},
        {"one spatial axis", {2, 3, 11}, {4, 3, 3}, strides: [2], padding: [{1, 1}]},
        {"three spatial axes", {1, 2, 4, 3, 4}, {2, 2, 2, 2, 3}, padding: :same}
      ] do
    test "conv: #{name}" do
      shapes = unquote(Macro.escape([input, kernel]))
      assert_gradients(&Nx.conv(&1, &2, unquote(opts)), shapes)
    end
  end

  test "conv: every alignment of a dilated input with the kernel" do
    for dilation <- [2, 3], taps <- [1, 2, 5], low <- [-1, 0, 1, 4], high <- [-1, 2] do
      opts = [
        input_dilation: [dilation, 2],
        padding: [{low, high}, {1, 0}],
        feature_group_size: 2
      ]

      assert_like_nx(&Nx.conv(&1, &2, opts), [noise({2, 2, 4, 3}), noise({4, 1, taps, 3})])
    end
  end

  test "conv: vectorized" do
    vectorized = for shape <- [{3, 1, 4, 5}, {3, 2, 4, 2}], do: Nx.vectorize(noise(shape), :batch)
    assert_like_nx(&Nx.conv/2, vectorized)
  end

  test "pooling" do
    for pool <- [&Nx.window_max/3, &Nx.window_min/3, &Nx.window_mean/3],
        {window, strides} <- [
          {{1, 3, 2, 1}, [1, 2, 2, 1]},
          {{1, 3, 2, 1}, [1, 1, 3, 1]},
          {{1, 3, 2, 1}, [1, 3, 2, 1]},
          {{1, 5, 6, 1}, [1, 1, 1, 1]},
          {{1, 7, 4, 1}, [1, 7, 4, 1]}
        ],
        do: assert_gradients(&pool.(&1, window, strides: strides), [{2, 7, 6, 3}])
  end

  defn softmax(x) do
    exponentials = Nx.exp(x - stop_grad(Nx.reduce_max(x, axes: [-1], keep_axes: true)))
    exponentials / Nx.sum(exponentials, axes: [-1], keep_axes: true)
  end

  defn attention(q, k, v),
    do: Nx.dot(softmax(Nx.dot(q, [2], [0], k, [2], [0]) / 2), [2], [0], v, [1], [0])

  defn normalized_layer(x, weights, bias) do
    x = Nx.dot(x, weights) + bias
    x = x * (1 + Nx.erf(x / Nx.sqrt(2))) / 2
    centred = x - Nx.mean(x, axes: [1], keep_axes: true)
    centred * Nx.rsqrt(Nx.variance(x, axes: [1], keep_axes: true) + 1.0e-5)
  end

  test "attention" do
    assert_gradients(&attention/3, [{2, 9, 4}, {2, 11, 4}, {2, 11, 5}])
  end

  test "a dense layer with GELU and layer norm" do
    assert_gradients(&normalized_layer/3, [{5, 7}, {7, 19}, {19}])
  end

  test "indexing, padding, sorting and scans" do
    for fun <- [
          &Nx.take(&1, Nx.tensor([[3, 0], [3, 3]])),
          &Nx.take_along_axis(&1, Nx.argsort(&1, axis: 1), axis: 1),
          &Nx.slice(&1, [1, 0], [3, 5], strides: [2, 2]),
          &Nx.pad(&1, 0.5, [{1, -1, 1}, {0, 2, 0}]),
          &Nx.put_slice(&1, [1, 1], Nx.exp(&1[[0..1, 0..2]])),
          &Nx.concatenate([&1, Nx.reverse(&1)], axis: 1),
          &Nx.cumulative_sum(&1, axis: 1),
          &Nx.reduce_max(&1, axes: [0]),
          &Nx.abs(Nx.fft(&1))
        ],
        do: assert_gradients(fun, [{4, 5}])
  end

  test "linear algebra" do
    well_conditioned = &Nx.add(&1, Nx.multiply(Nx.eye(4), 4))

    for fun <- [
          &Nx.LinAlg.invert(well_conditioned.(&1)),
          &Nx.LinAlg.triangular_solve(well_conditioned.(&1), &1),
          &Nx.LinAlg.cholesky(well_conditioned.(Nx.dot(&1, [1], &1, [1]))),
          &with({q, r} <- Nx.LinAlg.qr(well_conditioned.(&1)), do: Nx.add(q, r))
        ],
        do: assert_gradients(fun, [{4, 4}], 1.0e-4)
  end

  defn recurrent(x, weights) do
    {x, _weights} = while({x, weights}, _i <- 0..3, do: {Nx.tanh(Nx.dot(x, weights)), weights})
    x
  end

  defn branching(x), do: if(Nx.sum(x) > 0, do: Nx.exp(Nx.sin(x)), else: Nx.exp(Nx.cos(x)))

  test "loops and branches" do
    assert_gradients(&recurrent/2, [{2, 3}, {3, 3}])
    assert_gradients(&Nx.add(branching(&1), branching(Nx.negate(&1))), [{5}])
  end
end
