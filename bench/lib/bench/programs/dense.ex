defmodule Bench.Programs.Dense do
  @moduledoc "Matrix products, attention and convolutions."

  import Bench.Input
  import Nx.Defn

  alias Bench.Programs.Fused

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.jitted(:dense, __MODULE__,
      matmul: [normal({1024, 1024}), weights({1024, 1024})],
      matmul: [normal({128, 384}), weights({384, 1536})],
      matmul: [normal({61, 67}), weights({67, 53})],
      matmul: [normal({1, 768}), weights({768, 3072})],
      matmul: [normal({10_000, 64}), weights({64, 10})],
      matmul: [normal({511, 513}, :f64), weights({513, 509}, :f64)],
      matmul: [normal({512, 512}, :bf16), weights({512, 512}, :bf16)],
      matmul: [integers({256, 256}, -99..99), integers({256, 256}, -99..99)],
      batched_matmul: [normal({96, 128, 32}), normal({96, 32, 128})],
      dense_gelu: [normal({1024, 384}), weights({384, 1536}), normal({1536})],
      attention: List.duplicate(normal({12, 1024, 64}), 3),
      attention: List.duplicate(normal({48, 77, 32}), 3),
      conv: [normal({1, 56, 56, 64}), weights({3, 3, 64, 64})],
      conv: [normal({8, 14, 14, 256}), weights({1, 1, 256, 1024})],
      strided_conv: [normal({1, 224, 224, 3}), weights({7, 7, 3, 64})],
      depthwise_conv: [normal({1, 57, 57, 144}), weights({3, 3, 1, 144})],
      conv_gradient: [normal({16, 28, 28, 16}), weights({3, 3, 16, 32}), normal({16, 28, 28, 32})]
    )
  end

  defn matmul(a, b), do: Nx.dot(a, b)
  defn batched_matmul(a, b), do: Nx.dot(a, [2], [0], b, [1], [0])
  defn dense_gelu(x, kernel, bias), do: Fused.gelu(Nx.dot(x, kernel) + bias)

  defn attention(q, k, v) do
    scores = Nx.dot(q, [2], [0], k, [2], [0]) * Nx.rsqrt(Nx.axis_size(q, 2))
    batched_matmul(Fused.softmax(scores), v)
  end

  defn conv(x, kernel), do: channels_last(x, kernel, [])
  defn strided_conv(x, kernel), do: channels_last(x, kernel, strides: 2)

  defn depthwise_conv(x, kernel) do
    channels_last(x, kernel, feature_group_size: Nx.axis_size(x, 3))
  end

  defn conv_gradient(x, kernel, g) do
    grad({x, kernel}, fn {x, kernel} -> Nx.sum(conv(x, kernel) * g) end)
  end

  deftransformp channels_last(x, kernel, opts) do
    layout = [
      padding: :same,
      input_permutation: [0, 3, 1, 2],
      kernel_permutation: [3, 2, 0, 1],
      output_permutation: [0, 3, 1, 2]
    ]

    Nx.conv(x, kernel, layout ++ opts)
  end
end
