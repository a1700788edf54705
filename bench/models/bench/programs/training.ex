defmodule Bench.Programs.Training do
  @moduledoc """
  One Adam step of an Axon classifier, as `Axon.Loop` makes it, for each of the usual kinds of
  layer. The inputs are a batch and its labels. `LARGE=1` gives ten times the batch.
  """

  import Bench.Input
  import Bench.Programs.Libraries, only: [scaled: 1]

  alias Bench.{Call, Program}

  @classes 10

  @spec programs() :: [Program.t()]
  def programs do
    for {name, batch, layers} <- [
          {:mlp_step, normal({scaled(128), 784}), &mlp/1},
          {:tabular_step, normal({scaled(256), 30}), &tabular/1},
          {:cnn_step, normal({scaled(32), 28, 28, 1}), &cnn/1},
          {:residual_step, normal({scaled(16), 32, 32, 3}), &residual/1},
          {:separable_step, normal({scaled(16), 32, 32, 3}), &separable/1},
          {:decoder_step, normal({scaled(16), 28, 28, 1}), &decoder/1},
          {:temporal_step, normal({scaled(16), 500, 8}), &temporal/1},
          {:bag_of_words_step, integers({scaled(64), 50}, 0..4999), &bag_of_words/1},
          {:lstm_step, integers({scaled(16), 20}, 0..999), &recurrent(&1, :lstm)},
          {:gru_step, integers({scaled(16), 20}, 0..999), &recurrent(&1, :gru)},
          {:transformer_step, integers({scaled(8), 64}, 0..999), &transformer/1}
        ] do
      labels = integers({elem(batch.shape, 0)}, 0..(@classes - 1))
      %Program{class: :training, name: name, inputs: [batch, labels], prepare: &step(layers, &1)}
    end
  end

  defp step(layers, [x, labels]) do
    model = "x" |> Axon.input() |> layers.() |> Axon.flatten() |> Axon.dense(@classes)
    opts = [sparse: true, from_logits: true, reduction: :mean]
    loss = &Axon.Losses.categorical_cross_entropy(&1, &2, opts)
    # The first step is near rate * sign(gradient). With the default epsilon, rounding in a
    # tiny gradient would move it by more than the tolerance.
    optimizer = Polaris.Optimizers.adam(learning_rate: 1.0e-3, eps: 1.0e-4)
    {init, step} = Axon.Loop.train_step(model, loss, optimizer, seed: 1)
    state = Nx.Defn.jit_apply(init, [{x, labels}, Axon.ModelState.empty()], compiler: ExCubecl)
    Call.compiled(step, [{x, labels}, state])
  end

  defp mlp(x), do: x |> Axon.dense(512, activation: :relu) |> Axon.dense(256, activation: :relu)

  defp tabular(x) do
    for _layer <- 1..3, reduce: x do
      x -> x |> linear(64) |> Axon.batch_norm() |> Axon.elu() |> Axon.dropout(seed: 1)
    end
  end

  defp cnn(x) do
    for channels <- [32, 64], reduce: x do
      x -> x |> conv(channels, activation: :relu) |> Axon.max_pool(kernel_size: 2)
    end
  end

  # Among this many values, some lie so near 0 that ReLU's slope would depend on their rounding.
  defp residual(x) do
    normalised = &(&1 |> conv(32, use_bias: false) |> Axon.batch_norm())
    x = x |> normalised.() |> Axon.silu()
    block = x |> normalised.() |> Axon.silu() |> normalised.()
    x |> Axon.add(block) |> Axon.silu() |> Axon.global_avg_pool()
  end

  defp separable(x) do
    x
    |> conv(32, strides: 2, activation: :hard_silu)
    |> Axon.depthwise_conv(1, kernel_size: 3, padding: :same)
    |> Axon.group_norm(8)
    |> conv(64, kernel_size: 1, activation: :silu)
    |> Axon.spatial_dropout(rate: 0.1, seed: 1)
    |> Axon.adaptive_avg_pool(output_size: 4)
  end

  defp decoder(x) do
    x
    |> conv(16, strides: 2, activation: :leaky_relu)
    |> conv(32, strides: 2, use_bias: false)
    |> Axon.instance_norm()
    |> Axon.conv_transpose(16, kernel_size: 4, strides: 2, padding: :same, activation: :tanh)
    |> Axon.resize({28, 28})
    |> conv(1, activation: :sigmoid)
  end

  defp temporal(x) do
    for dilation <- [1, 2], reduce: x do
      x ->
        x
        |> conv(32, kernel_size: 5, kernel_dilation: dilation, activation: :gelu)
        |> Axon.avg_pool(kernel_size: 2)
    end
  end

  defp bag_of_words(ids),
    do: ids |> Axon.embedding(5000, 64) |> Axon.global_max_pool() |> Axon.dense(64) |> Axon.mish()

  # Nx differentiates a recurrence only when it is unrolled.
  defp recurrent(ids, cell) do
    {outputs, _state} = apply(Axon, cell, [Axon.embedding(ids, 1000, 32), 64, [unroll: :static]])
    outputs
  end

  defp transformer(ids) do
    # Normalising Axon's default of 0.01 makes the table's gradient a hundred times larger, and
    # Adam's first step then magnifies its last bit past the tolerance.
    x = Axon.embedding(ids, 1000, 128, kernel_initializer: Axon.Initializers.normal(scale: 1.0))
    normalised = Axon.layer_norm(x)

    heads =
      for _part <- 1..3, do: normalised |> linear(128) |> Axon.reshape({:batch, 64, 4, 32})

    x = Axon.add(x, (&attention/4) |> Axon.layer(heads) |> Axon.dense(128))
    hidden = x |> Axon.layer_norm() |> Axon.dense(512, activation: :gelu) |> Axon.dense(128)
    x |> Axon.add(Axon.dropout(hidden, rate: 0.1, seed: 1)) |> Axon.global_avg_pool()
  end

  defp attention(query, key, value, _opts) do
    [query, key, value] = Enum.map([query, key, value], &Nx.transpose(&1, axes: [0, 2, 1, 3]))

    query
    |> Nx.dot([3], [0, 1], key, [3], [0, 1])
    |> Nx.multiply(32 ** -0.5)
    |> Axon.Activations.softmax()
    |> Nx.dot([3], [0, 1], value, [2], [0, 1])
    |> Nx.transpose(axes: [0, 2, 1, 3])
    |> Nx.flatten(axes: [2, 3])
  end

  # A bias that a normalisation or a softmax cancels has only rounding for a gradient.
  defp linear(x, units), do: Axon.dense(x, units, use_bias: false)

  defp conv(x, channels, opts),
    do: Axon.conv(x, channels, Keyword.merge([kernel_size: 3, padding: :same], opts))
end
