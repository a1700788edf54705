defmodule Bench.Programs.Chat do
  @moduledoc """
  SmolLM2-135M-Instruct through Bumblebee, beside llama.cpp, and beside XLA where that has the form.

  Decoding writes 32 tokens after a prompt of 8, whose time is included. Reading a prompt fills
  the cache and gives the next token's logits.
  """

  alias Bench.{Pretrained, Program}
  alias Bench.Programs.Models

  @short_prompt 8
  @new_tokens 32
  @long_prompt 512

  @layer_weights 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536)
  @vocabulary_weights 49_152 * 576

  # `:bits` is what a weight takes in llama.cpp's `:encoding`, with its share of a block's scale.
  # `:shortfall` and `:divergence` bound the measures of those names in `peer/llama.py`. In 4 bits
  # they are twice what Q4_0 reaches. They catch a wrong model: `make check-models` judges quality.
  @forms [
    %{
      name: "f32",
      form: :f32,
      encoding: "F32",
      bits: 32,
      decoding: 1.1,
      prompt: nil,
      shortfall: 0.001,
      divergence: 0.0001
    },
    %{
      name: "bf16",
      form: :bf16,
      encoding: "BF16",
      bits: 16,
      decoding: 1.3,
      prompt: nil,
      shortfall: 0.02,
      divergence: 0.02
    },
    %{
      name: "8_bits",
      form: {:bits, 8},
      encoding: "Q8_0",
      bits: 8.5,
      decoding: 1.6,
      prompt: 2.5,
      shortfall: 0.02,
      divergence: 0.02
    },
    %{
      name: "4_bits",
      form: {:bits, 4},
      encoding: "Q4_0",
      bits: 4.5,
      decoding: 2,
      prompt: 2.5,
      shortfall: 0.6,
      divergence: 0.6
    }
  ]

  @spec programs() :: [Program.t()]
  def programs do
    decoding = for batch <- [1, 4], form <- @forms, do: decoding(form, batch)
    # Four long prompts take seconds a call, so they are timed only in the forms with a target.
    prompts =
      for batch <- [1, 4], form <- @forms, batch == 1 or form.prompt, do: prompt(form, batch)

    decoding ++ prompts ++ [bf16_precision()]
  end

  defp decoding(form, batch) do
    # llama.cpp keeps the vocabulary in 8 bits or more.
    step = (@layer_weights * form.bits + @vocabulary_weights * max(form.bits, 8.5)) / 8
    work = %{streamed: step * @new_tokens, tokens: batch * @new_tokens}
    inputs = Pretrained.prose(:smollm2, {batch, @short_prompt})
    function_of = &Pretrained.greedy_tokens(&1, :smollm2, @new_tokens)

    %{
      Models.program(:smollm2, form.form, function_of, inputs, work)
      | name: :"smollm2_decode_#{form.name}",
        check: {:near_f32, "llama.shortfall", form.shortfall}
    }
    |> beside_llama(form, {"llama.new_tokens", count: @new_tokens}, form.decoding)
  end

  defp prompt(form, batch),
    do: form |> reading(batch) |> beside_llama(form, {"llama.next_logits", []}, form.prompt)

  defp bf16_precision do
    bf16 = Enum.find(@forms, &(&1.form == :bf16))
    reading(%{bf16 | name: "f32", form: :bf16_precision}, 1)
  end

  defp reading(form, batch) do
    # A token attends to half of the prompt, on average.
    per_token = 2 * @layer_weights + 30 * 2 * 576 * @long_prompt
    flops = batch * (@long_prompt * per_token + 2 * @vocabulary_weights)
    work = %{flops: flops, tokens: batch * @long_prompt}
    inputs = Pretrained.prose(:smollm2, {batch, @long_prompt})

    %{
      Models.program(:smollm2, form.form, &Pretrained.next_logits/1, inputs, work)
      | name: :"smollm2_prompt_#{form.name}",
        check: {:near_f32, "llama.divergence", form.divergence}
    }
  end

  defp beside_llama(program, form, {function, options}, target) do
    label = "llama.cpp #{form.encoding}"
    xla = if program.class == :quantized, do: [], else: program.peers
    llama = {label, {function, [encoding: form.encoding] ++ options}}
    %{program | peers: xla ++ [llama], targets: Map.put(program.targets, label, target)}
  end
end
