defmodule Bench.GpuTest do
  use ExUnit.Case

  alias Bench.{Input, Peer, Pretrained}

  @moduletag :gpu

  test "MiniLM's hidden states are the CPU's" do
    model = Pretrained.load(:minilm)
    [ids] = Peer.generate([Input.integers({2, 72}, 1000..20_000)])
    mask = Nx.less(Nx.iota({2, 72}), 130)
    assert_like_cpu(Pretrained.hidden_states(model), [model.params, ids, mask], 1.0e-5)
  end

  test "ResNet-50's logits are the CPU's" do
    model = Pretrained.load(:resnet50)
    [pixels] = Peer.generate([Input.normal({1, 224, 224, 3})])
    assert_like_cpu(Pretrained.logits(model), [model.params, pixels], 1.0e-5)
  end

  test "distilgpt2's greedy tokens are the CPU's" do
    model = Pretrained.load(:distilgpt2)
    generate = Pretrained.new_tokens(model, Pretrained.generation_config(:distilgpt2))
    prompt = Nx.u32([[464, 1266, 1517, 546, 10_345, 8300, 318]])
    assert_like_cpu(generate, [model.params, prompt, Nx.s64([0])], 0)
  end

  test "SmolLM2 takes as much memory on the GPU as on the host, in bf16" do
    %{params: params} = Pretrained.load(:smollm2, type: :bf16)
    on_host = params |> Peer.leaves() |> Enum.map(&Nx.byte_size/1) |> Enum.sum()
    live_bytes = fn -> get_in(ExCubecl.stats().memory, [{:gpu, 0}, :live_bytes]) || 0 end

    before = live_bytes.()
    on_gpu = Nx.backend_copy(params, {ExCubecl.Backend, device: :gpu})
    # Buffers come in sixteen sizes to an octave.
    assert live_bytes.() - before <= on_host * 17 / 16
    Nx.backend_deallocate(on_gpu)
  end

  test "a token of SmolLM2 in 4 bits is the CPU's, and decodes no matrix" do
    {model, _opts} = Pretrained.load_as(:smollm2, {:bits, 4})
    args = [model.params, Nx.u32([[504]]), Nx.u32([[1]])]
    assert_like_cpu(Pretrained.text_logits(model), args, 1.0e-4)

    # The smallest matrix is 576 x 192.
    explanation = ExCubecl.explain(Pretrained.text_logits(model), args, device: :gpu)
    assert explanation.peak_bytes < 576 * 192 * 4
  end

  test "a CNN's training step, with batch norm, dropout and Adam, is the CPU's" do
    model =
      Axon.input("x")
      |> Axon.conv(16, kernel_size: 3, padding: :same, use_bias: false)
      |> Axon.batch_norm()
      |> Axon.relu()
      |> Axon.max_pool(kernel_size: 2)
      |> Axon.conv(32, kernel_size: 3, strides: 2, activation: :tanh)
      |> Axon.avg_pool(kernel_size: 2)
      |> Axon.flatten()
      |> Axon.dropout(rate: 0.25, seed: 1)
      |> Axon.dense(10, activation: :softmax)

    [x, labels] = Peer.generate([Input.normal({16, 28, 28, 3}), Input.integers({16, 1}, 0..9)])
    batch = {x, Nx.equal(labels, Nx.iota({1, 10}))}
    # A first step is near rate * sign(gradient), so the default epsilon would magnify rounding.
    adam = Polaris.Optimizers.adam(learning_rate: 0.01, eps: 1.0e-3)
    {init, step} = Axon.Loop.train_step(model, :categorical_cross_entropy, adam, seed: 1)
    assert_like_cpu(step, [batch, init.(batch, Axon.ModelState.empty())], 1.0e-4)
  end

  # Each result is within `tolerance` of the CPU's greatest.
  defp assert_like_cpu(fun, args, tolerance) do
    assert Enum.all?(ExCubecl.explain(fun, args, device: :gpu).kernels, &(&1.device != :cpu))

    [expected, actual] =
      for device <- [:cpu, :gpu] do
        results = ExCubecl.jit_apply(fun, args, device: device)
        Peer.leaves(Nx.backend_copy(results, ExCubecl.Backend))
      end

    for {expected, actual} <- Enum.zip(expected, actual) do
      assert greatest(Nx.subtract(actual, expected)) <= tolerance * greatest(expected)
    end
  end

  defp greatest(tensor), do: Nx.to_number(Nx.reduce_max(Nx.abs(tensor)))
end
