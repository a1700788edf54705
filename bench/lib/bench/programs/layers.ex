defmodule Bench.Programs.Layers do
  @moduledoc "Pieces of neural networks, as users of Axon and Bumblebee write them."

  import Bench.Input
  import Nx.Defn

  alias Bench.Programs.{Dense, Fused, Movement}

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      loops: [
        gru: [normal({50, 4, 24}), weights({24, 192}), weights({64, 192})]
      ],
      fused: [
        mish: [normal({8, 40, 40, 64})],
        log_softmax: [normal({16, 32_000})],
        embed_and_norm: [normal({5000, 256}), integers({8, 160}, 0..4999), normal({160, 256})],
        rms_norm_gradient: [
          normal({512, 640}, :f64),
          normal({640}, :f64),
          normal({512, 640}, :f64)
        ],
        bias_gradient: [normal({64, 197, 10}), normal({64, 197, 10})],
        instance_norm: [normal({4, 24, 57, 57})],
        focal_loss: [normal({8000, 80}, :bf16), uniform({8000, 80}, 0, 1)],
        clip_by_norm: [normal({784, 256}), normal({256}), normal({256, 10})],
        gelu_gradient: [normal({197, 3072}), normal({197, 3072})],
        causal_softmax: [normal({12, 200, 200})],
        squeeze_excite: [normal({8, 28, 28, 96})],
        quantize: [normal({1024, 1000})],
        group_norm: [normal({4, 32, 32, 128})],
        batch_norm_gradient: [
          normal({256, 500}),
          normal({500}),
          normal({500}),
          normal({256, 500})
        ],
        binary_loss: [normal({300_007}), uniform({300_007}, 0, 1)],
        masked_mean: [normal({32, 100, 384}), integers({32, 100}, 0..1)],
        channel_softmax: [normal({2, 21, 128, 128})],
        rms_norm: [normal({700, 2048}), normal({2048})],
        swiglu: [normal({333, 2816}, :bf16)],
        batch_norm: [normal({32, 28, 28, 48}), normal({48}), normal({48})],
        rotary: [normal({16, 300, 64}), normal({300, 32})],
        class_loss_gradient: [normal({20_000, 10}), integers({20_000}, 0..9)]
      ],
      movement: [
        shift_windows: [normal({4, 56, 56, 96})],
        repeat_heads: [normal({2, 4, 600, 64}, :bf16)],
        pixel_shuffle: [normal({2, 90, 160, 12})],
        average_pool_gradient: [normal({8, 28, 28, 64}), normal({8, 14, 14, 64})],
        cache_append: [normal({8, 511, 12, 64}, :bf16), normal({8, 1, 12, 64}, :bf16)],
        reflect_pad: [normal({4, 128, 128, 16})],
        one_hot: [integers({4000}, 0..299)],
        max_pool_gradient: [normal({16, 32, 32, 32}), normal({16, 16, 16, 32})],
        merge_heads: [normal({8, 12, 197, 64}, :f16)],
        patches: [normal({8, 224, 224, 3})],
        pick_per_row: [normal({5000, 200}), integers({5000, 20}, 0..199)]
      ],
      dense: [
        first_conv: [normal({16, 32, 32, 3}), weights({3, 3, 3, 16})],
        feed_forward: [normal({20, 512}), weights({512, 2048}), weights({2048, 512})],
        depthwise_gradient: [
          normal({8, 28, 28, 48}),
          weights({3, 3, 1, 48}),
          normal({8, 28, 28, 48})
        ],
        temporal_conv: [normal({8, 500, 40}), weights({5, 40, 64})],
        window_attention: List.duplicate(normal({192, 49, 32}), 3),
        low_rank: [normal({300, 1024}), weights({1024, 8}), weights({8, 1024})],
        vocabulary_head: [normal({2, 512}, :f16), normal({20_000, 512}, :f16, 0.04)],
        upsampling_conv: [normal({2, 24, 24, 64}), weights({4, 4, 64, 32})],
        grouped_attention: [normal({8, 4, 64}), normal({8, 900, 64}), normal({8, 900, 64})],
        dense_gradient: [normal({64, 300}), weights({300, 100}), normal({64, 100})],
        quantized_dense: [
          integers({96, 768}, -127..127, :s8),
          integers({768, 768}, -127..127, :s8)
        ],
        channels_first_conv: [normal({4, 32, 40, 40}), normal({48, 32, 3, 3}, :f32, 0.06)]
      ]
    )
  end

  defn rms_norm(x, gain) do
    x * Nx.rsqrt(Nx.mean(x ** 2, axes: [-1], keep_axes: true) + 1.0e-6) * gain
  end

  defn swiglu(x) do
    {gate, value} = Nx.split(x, 0.5, axis: -1)
    gate * Nx.sigmoid(gate) * value
  end

  defn batch_norm(x, gain, bias) do
    centred = x - Nx.mean(x, axes: [0, 1, 2])
    variance = Nx.mean(centred ** 2, axes: [0, 1, 2])
    Nx.max(centred * (gain * Nx.rsqrt(variance + 1.0e-5)) + bias, 0)
  end

  defn rotary(x, angles) do
    {low, high} = Nx.split(x, 0.5, axis: -1)
    {cos, sin} = {Nx.cos(angles), Nx.sin(angles)}
    Nx.concatenate([low * cos - high * sin, high * cos + low * sin], axis: -1)
  end

  defn class_loss_gradient(logits, labels) do
    targets = Nx.new_axis(labels, 1) == Nx.iota({1, Nx.axis_size(logits, 1)})
    value_and_grad(logits, &Fused.cross_entropy(&1, targets))
  end

  defn patches(images) do
    images
    |> Nx.reshape({:auto, 14, 16, 14, 16, 3})
    |> Nx.transpose(axes: [0, 1, 3, 2, 4, 5])
    |> Nx.reshape({:auto, 196, 768})
  end

  defn pick_per_row(x, indices), do: Nx.take_along_axis(x, indices, axis: 1)
  defn quantized_dense(x, kernel), do: Nx.dot(Nx.as_type(x, :s32), Nx.as_type(kernel, :s32))
  defn channels_first_conv(x, kernel), do: Nx.conv(x, kernel, padding: :same)

  defn group_norm(x) do
    groups = Nx.reshape(x, {Nx.axis_size(x, 0), :auto, 32, 4})
    centred = groups - Nx.mean(groups, axes: [1, 3], keep_axes: true)
    variance = Nx.mean(centred ** 2, axes: [1, 3], keep_axes: true)
    Nx.reshape(centred * Nx.rsqrt(variance + 1.0e-5), x)
  end

  defn batch_norm_gradient(x, gain, bias, g) do
    grad({x, gain, bias}, fn {x, gain, bias} ->
      centred = x - Nx.mean(x, axes: [0])
      Nx.sum((centred * Nx.rsqrt(Nx.mean(centred ** 2, axes: [0]) + 1.0e-5) * gain + bias) * g)
    end)
  end

  defn binary_loss(logits, targets) do
    Nx.mean(Nx.max(logits, 0) - logits * targets + Nx.log1p(Nx.exp(-Nx.abs(logits))))
  end

  defn masked_mean(states, mask) do
    mask = Nx.new_axis(mask, -1)
    Nx.sum(states * mask, axes: [1]) / Nx.sum(mask, axes: [1])
  end

  defn channel_softmax(x) do
    exponentials = Nx.exp(x - Nx.reduce_max(x, axes: [1], keep_axes: true))
    exponentials / Nx.sum(exponentials, axes: [1], keep_axes: true)
  end

  defn max_pool_gradient(x, g) do
    grad(x, &Nx.sum(Nx.window_max(&1, {1, 2, 2, 1}, strides: [1, 2, 2, 1]) * g))
  end

  defn merge_heads(x), do: Nx.transpose(x, axes: [0, 2, 1, 3])

  defn gru(xs, input_kernel, hidden_kernel) do
    zeros = Nx.broadcast(0.0, {Nx.axis_size(xs, 1), 64})

    {hidden, _input_kernel, _hidden_kernel} =
      while {hidden = zeros, input_kernel, hidden_kernel}, x <- xs do
        {from_x, from_hidden} = {Nx.dot(x, input_kernel), Nx.dot(hidden, hidden_kernel)}
        gates = Nx.sigmoid(from_x[[.., 0..127]] + from_hidden[[.., 0..127]])
        {reset, keep} = Nx.split(gates, 64, axis: 1)
        fresh = Nx.tanh(from_x[[.., 128..191]] + reset * from_hidden[[.., 128..191]])
        {keep * hidden + (1 - keep) * fresh, input_kernel, hidden_kernel}
      end

    hidden
  end

  defn grouped_attention(q, k, v), do: Dense.attention(q, k, v)

  defn dense_gradient(x, kernel, g) do
    grad({x, kernel}, fn {x, kernel} -> Nx.sum(Nx.tanh(Nx.dot(x, kernel)) * g) end)
  end

  defn clip_by_norm(a, b, c) do
    scale = Nx.min(1, Nx.rsqrt(Nx.sum(a ** 2) + Nx.sum(b ** 2) + Nx.sum(c ** 2)))
    {a * scale, b * scale, c * scale}
  end

  defn gelu_gradient(x, g) do
    grad(x, &Nx.sum(0.5 * &1 * (1 + Nx.tanh(0.796875 * (&1 + 0.046875 * &1 ** 3))) * g))
  end

  defn causal_softmax(x) do
    Fused.softmax(
      Nx.select(Nx.iota(Nx.shape(x), axis: 1) >= Nx.iota(Nx.shape(x), axis: 2), x, -1.0e9)
    )
  end

  defn squeeze_excite(x), do: x * Nx.sigmoid(Nx.mean(x, axes: [1, 2], keep_axes: true))

  defn quantize(x) do
    largest = Nx.reduce_max(Nx.abs(x), axes: [1], keep_axes: true)
    {Nx.as_type(Nx.clip(Nx.floor(x * 32), -127, 127), :s8), largest}
  end

  defn reflect_pad(x) do
    x = Nx.concatenate([x[[.., 1..1]], x, x[[.., -2..-2//1]]], axis: 1)
    Nx.concatenate([x[[.., .., 1..1]], x, x[[.., .., -2..-2//1]]], axis: 2)
  end

  defn one_hot(labels), do: Nx.as_type(Nx.new_axis(labels, 1) == Nx.iota({1, 300}), :f32)
  defn low_rank(x, down, up), do: x + Nx.dot(Nx.dot(x, down), up)
  defn vocabulary_head(x, table), do: Nx.dot(x, [1], table, [1])

  defn upsampling_conv(x, kernel) do
    Nx.conv(x, kernel,
      input_dilation: 2,
      padding: [{2, 2}, {2, 2}],
      input_permutation: [0, 3, 1, 2],
      kernel_permutation: [3, 2, 0, 1],
      output_permutation: [0, 3, 1, 2]
    )
  end

  defn bias_gradient(y, g), do: Nx.sum(Nx.select(y > 0, g, 0), axes: [0, 1])

  defn instance_norm(x) do
    centred = x - Nx.mean(x, axes: [2, 3], keep_axes: true)
    centred / Nx.sqrt(Nx.variance(x, axes: [2, 3], keep_axes: true) + 1.0e-5)
  end

  defn focal_loss(logits, targets) do
    p = Nx.sigmoid(Nx.as_type(logits, :f32))
    right = Nx.select(targets > 0.9, p, 1 - p)
    -Nx.sum((1 - right) ** 1.5 * Nx.log(right), axes: [1])
  end

  defn pixel_shuffle(x) do
    {batch, height, width, _channels} = Nx.shape(x)

    x
    |> Nx.reshape({batch, height, width, 2, 2, 3})
    |> Nx.transpose(axes: [0, 1, 3, 2, 4, 5])
    |> Nx.reshape({batch, 2 * height, 2 * width, 3})
  end

  defn average_pool_gradient(x, g) do
    grad(x, &Nx.sum(Movement.average_pool(&1) * g))
  end

  defn cache_append(cache, step), do: Nx.concatenate([cache, step], axis: 1)

  defn depthwise_gradient(x, kernel, g) do
    grad({x, kernel}, fn {x, kernel} ->
      Nx.sum(Dense.depthwise_conv(x, kernel) * g)
    end)
  end

  defn temporal_conv(x, kernel) do
    Nx.conv(x, kernel,
      kernel_dilation: 2,
      input_permutation: [0, 2, 1],
      kernel_permutation: [2, 1, 0],
      output_permutation: [0, 2, 1]
    )
  end

  defn window_attention(q, k, v), do: Dense.attention(q, k, v)

  defn mish(x), do: x * Nx.tanh(Nx.log1p(Nx.exp(x)))
  defn log_softmax(x), do: x - Nx.logsumexp(x, axes: [1], keep_axes: true)

  defn embed_and_norm(table, ids, positions),
    do: Fused.layer_norm(Nx.take(table, ids) + positions, 2, 1)

  defn rms_norm_gradient(x, gain, g) do
    grad({x, gain}, fn {x, gain} -> Nx.sum(rms_norm(x, gain) * g) end)
  end

  defn shift_windows(x) do
    x = Nx.concatenate([x[[.., 3..-1//1]], x[[.., 0..2]]], axis: 1)

    [x[[.., .., 3..-1//1]], x[[.., .., 0..2]]]
    |> Nx.concatenate(axis: 2)
    |> Nx.reshape({:auto, 8, 7, 8, 7, 96})
    |> Nx.transpose(axes: [0, 1, 3, 2, 4, 5])
  end

  defn repeat_heads(x), do: x |> Nx.new_axis(2) |> Nx.tile([1, 1, 4, 1, 1])
  defn first_conv(x, kernel), do: Nx.max(Dense.conv(x, kernel), 0)
  defn feed_forward(x, up, down), do: x + Nx.dot(Nx.max(Nx.dot(x, up), 0), down)
end
