defmodule Bench.Programs.Models do
  @moduledoc """
  Pretrained models through Bumblebee, compiled ahead as a serving compiles them.

  The class `models` has them at their own precision, `precision` has f32 models with
  `precision: :bf16`, and `quantized` has narrow weights with `precision: :int8`.
  """

  import Bench.Input

  alias Bench.{Call, Pretrained, Program}

  @tokens 128
  @new_tokens 24
  # Four units in the last place of a bf16.
  @bf16_tolerance 4 / 128

  # For each of 6 layers, products with 384 x (4 x 384 + 2 x 1536) weights, and attention's two.
  @minilm_flops 6 * 2 * @tokens * 384 * (4 * 384 + 2 * 1536 + 2 * @tokens)
  @resnet50_flops 2 * 4.09e9
  @vit_flops 12 * 2 * 197 * 768 * (12 * 768 + 2 * 197) + 2 * 196 * 768 * 768

  @spec programs() :: [Program.t()]
  def programs do
    onnx = [{Program.xla(), :xla}, {"ONNX Runtime", {"ort.minilm", []}}]

    [
      minilm_compiling(),
      %{minilm(1) | peers: onnx},
      %{minilm(8) | peers: onnx},
      %{minilm(1, :bf16) | name: :minilm_bf16, check: minilm_check()},
      reranker(),
      resnet50(),
      vit(),
      distilgpt2(),
      flan_t5(),
      whisper()
    ] ++
      Enum.map([&minilm(1, &1), &minilm(8, &1), &resnet50/1, &vit/1], &in_bf16_precision/1) ++
      Enum.map([1, 8], &minilm_8_bits/1)
  end

  @doc """
  A program of the model `name` in a form. `function_of` takes the loaded model, and gives a
  function of its parameters and the inputs.
  """
  @spec program(Pretrained.name(), Pretrained.form(), fun(), [Bench.Input.t()], Program.work()) ::
          Program.t()
  def program(name, form, function_of, inputs, work) do
    {class, arithmetic, targets} =
      case form do
        :bf16_precision -> {:precision, :bf16, %{Program.xla() => 2}}
        {:bits, _bits} -> {:quantized, :int8, %{}}
        type -> {:models, type, %{Program.xla() => 1.5}}
      end

    prepare = fn tensors ->
      {model, options} = Pretrained.load_as(name, form)
      Call.compiled(function_of.(model), [model.params | tensors], options)
    end

    work = Map.put(work, :arithmetic, arithmetic)

    %Program{
      class: class,
      name: name,
      inputs: inputs,
      prepare: prepare,
      work: work,
      targets: targets
    }
  end

  defp minilm(batch, form \\ :f32) do
    inputs = Pretrained.prose(:minilm, {batch, @tokens})
    program(:minilm, form, &Pretrained.hidden_states/1, inputs, %{flops: batch * @minilm_flops})
  end

  defp minilm_8_bits(batch) do
    label = "ONNX Runtime int8"

    %{
      minilm(batch, {:bits, 8})
      | name: :minilm_8_bits,
        peers: [{label, {"ort.minilm", int8: true}}],
        check: minilm_check(),
        targets: %{label => 1.3}
    }
  end

  defp minilm_check, do: {:near_f32, "ort.cosine_distance", 0.01}

  defp in_bf16_precision(program_of),
    do: %{program_of.(:bf16_precision) | check: {:within, @bf16_tolerance}}

  defp minilm_compiling do
    %Program{
      class: :compiling,
      name: :minilm,
      inputs: &Pretrained.prose(:minilm, {1, @tokens + &1}),
      prepare: fn inputs ->
        model = Pretrained.load(:minilm)
        Call.compiling(Pretrained.hidden_states(model), [model.params | inputs])
      end
    }
  end

  defp reranker do
    inputs = Pretrained.prose(:reranker, {8, @tokens})
    program(:reranker, :f32, &Pretrained.text_logits/1, inputs, %{flops: 8 * @minilm_flops})
  end

  defp resnet50(form \\ :f32), do: classifier(:resnet50, form, @resnet50_flops)
  defp vit(form \\ :f32), do: classifier(:vit, form, @vit_flops)

  defp classifier(name, form, flops),
    do: program(name, form, &Pretrained.logits/1, [normal({1, 224, 224, 3})], %{flops: flops})

  defp distilgpt2 do
    layers = 6 * 12 * 768 * 768
    inputs = Pretrained.prose(:distilgpt2, {1, 32})
    generator(:distilgpt2, inputs, 2 * 32 * layers, layers + 50_257 * 768)
  end

  # Each of the decoder's layers projects the encoder's output once, to keys and values.
  defp flan_t5 do
    {projection, feed_forward} = {512 * 384, 3 * 512 * 1024}
    flops = 8 * 2 * @tokens * (6 * projection + feed_forward + 2 * @tokens * 384)
    step = 8 * (6 * projection + feed_forward) + 32_128 * 512
    generator(:flan_t5, Pretrained.prose(:flan_t5, {1, @tokens}), flops, step)
  end

  # As for flan-T5, and each step also reads those keys and values.
  defp whisper do
    flops = 4 * 2 * 1500 * 384 * (14 * 384 + 2 * 1500) + 2 * 3 * 384 * (3000 * 80 + 1500 * 384)
    step = 4 * 384 * (14 * 384 + 2 * 1500) + 51_865 * 384
    generator(:whisper, [normal({1, 3000, 80}, :f32, 0.5)], flops, step)
  end

  defp generator(name, inputs, flops, floats_per_step) do
    work = %{flops: flops, streamed: 4 * floats_per_step * @new_tokens, tokens: @new_tokens}
    program(name, :f32, &Pretrained.greedy_tokens(&1, name, @new_tokens), inputs, work)
  end
end
