defmodule Bench.Programs.Models do
  @moduledoc """
  Pretrained models through Bumblebee, compiled ahead as a serving compiles them. The peers
  are the same models written in JAX, and ONNX Runtime.
  """

  import Bench.Input

  alias Bench.{Pretrained, Program}
  alias Bench.Programs.Compiling

  @tokens 128
  # For each of 6 layers, products with 384 x (4 x 384 + 2 x 1536) weights, and attention's two.
  @minilm_flops 6 * 2 * @tokens * 384 * (4 * 384 + 2 * 1536 + 2 * @tokens)
  @resnet50_flops 2 * 4.09e9

  @spec programs() :: [Program.t()]
  def programs,
    do: [minilm_compiling(), minilm(1), minilm(8), minilm_bf16(), resnet50(), distilgpt2()]

  defp minilm(batch) do
    %Program{
      class: :models,
      name: :minilm,
      inputs: sentences(batch, @tokens),
      prepare: &encode_call(&1, []),
      peers: [{Program.xla(), "bert.minilm"}, {"ONNX Runtime", "ort.minilm"}],
      flops: batch * @minilm_flops
    }
  end

  defp minilm_bf16 do
    %{
      minilm(1)
      | name: :minilm_bf16,
        prepare: &encode_call(&1, type: :bf16),
        peers: [{Program.xla(), "bert.minilm_bf16"}]
    }
  end

  defp minilm_compiling do
    %Program{
      class: :compiling,
      name: :minilm,
      inputs: &sentences(1, @tokens + &1),
      prepare: fn inputs ->
        model = Pretrained.load(:minilm)
        Compiling.compile_call(Pretrained.hidden_states(model), [model.params | inputs])
      end,
      peers: [{Program.xla(), "compiling.minilm"}]
    }
  end

  defp resnet50 do
    %Program{
      class: :models,
      name: :resnet50,
      inputs: [normal({1, 224, 224, 3})],
      prepare: fn [images] ->
        model = Pretrained.load(:resnet50)
        Program.compiled_call(Pretrained.logits(model), [model.params, images])
      end,
      peers: [{Program.xla(), "resnet.resnet50"}],
      flops: @resnet50_flops
    }
  end

  defp distilgpt2 do
    %Program{
      class: :models,
      name: :distilgpt2,
      inputs: [integers({1, 32}, 0..50_000, :u32)],
      prepare: fn [prompt] ->
        model = Pretrained.load(:distilgpt2)
        generate = Pretrained.new_tokens(model, Pretrained.generation_config(:distilgpt2))
        Program.compiled_call(generate, [model.params, prompt, Nx.s64([0])])
      end,
      peers: [{Program.xla(), "gpt2.distilgpt2"}]
    }
  end

  defp sentences(batch, tokens) do
    [integers({batch, tokens}, 1000..30_000, :u32), integers({batch, tokens}, 1..1, :u32)]
  end

  defp encode_call(inputs, opts) do
    model = Pretrained.load(:minilm, opts)
    Program.compiled_call(Pretrained.hidden_states(model), [model.params | inputs])
  end
end
