defmodule Bench.Programs.Layers do
  @moduledoc "Pieces of neural networks, as users of Axon and Bumblebee write them."

  import Bench.Input
  import Nx.Defn

  alias Bench.Programs.Fused

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      fused: [
        rms_norm: [normal({700, 2048}), normal({2048})],
        swiglu: [normal({333, 2816}, :bf16)],
        batch_norm: [normal({32, 28, 28, 48}), normal({48}), normal({48})],
        rotary: [normal({16, 300, 64}), normal({300, 32})],
        class_loss_gradient: [normal({20_000, 10}), integers({20_000}, 0..9)]
      ],
      movement: [
        patches: [normal({8, 224, 224, 3})],
        pick_per_row: [normal({5000, 200}), integers({5000, 20}, 0..199)]
      ],
      dense: [
        quantized_dense: [integers({96, 768}, -127..127, :s8), integers({768, 768}, -127..127, :s8)],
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
end
