defmodule Examples.Chat do
  @moduledoc "SmolLM2 in 4 bits as the entries of an exported file. `docs/apps.md` explains them."

  alias Bumblebee.Text.Generation
  alias Nx.Defn.Composite

  @context 512
  @lengths [prefill: 64, prefill_8: 8, decode: 1]

  @typedoc "`:step` takes the parameters and a map of `input_ids` and `cache`."
  @type t :: %{
          model: Bumblebee.model_info(),
          tokenizer: Bumblebee.Tokenizer.t(),
          step: function(),
          cache: Nx.Container.t()
        }

  @spec load(Bumblebee.repository()) :: t()
  def load(repository) do
    {:ok, %{spec: spec} = model} = Bumblebee.load_model(repository)
    model = update_in(model.params, &ExCubecl.quantize(&1, bits: 4))
    {:ok, tokenizer} = Bumblebee.load_tokenizer(repository, type: :gpt2)
    {_init, predict} = Axon.build(model.model)
    times = div(spec.num_attention_heads, spec.num_key_value_heads)

    cache =
      spec |> Generation.init_cache(1, @context, %{}) |> heads(&once(&1, times))

    step = fn params, %{input_ids: ids, cache: cache} ->
      outputs =
        predict.(params, %{
          "input_ids" => ids,
          "attention_mask" => Nx.broadcast(1, ids),
          "position_ids" => Nx.add(Nx.iota(ids.shape), cache.offset),
          "cache" => heads(cache, &repeated(&1, times))
        })

      # Past its end Bumblebee overwrites the cache's last places, so the step gives no token.
      fits = Nx.less_equal(outputs.cache.offset, @context)
      logits = outputs.logits[[0, -1]]

      %{
        logits: Nx.select(fits, logits, Nx.Constants.nan()),
        next_id: Nx.select(fits, Nx.argmax(logits), -1),
        cache: heads(outputs.cache, &once(&1, times))
      }
    end

    %{model: model, tokenizer: tokenizer, step: step, cache: cache}
  end

  @spec export(t(), Path.t()) :: ExCubecl.outcome()
  def export(%{model: model, step: step} = chat, path) do
    steps =
      for {name, length} <- @lengths do
        inputs = %{input_ids: Nx.template({1, length}, :s32), cache: Nx.to_template(chat.cache)}
        {name, {step, [model.params, inputs]}}
      end

    ExCubecl.export(steps ++ [tables: {& &1, [tables(chat)]}], path,
      state: "cache",
      precision: :int8
    )
  end

  @doc "The ids of a question in the model's chat format."
  @spec prompt(t(), String.t()) :: [non_neg_integer()]
  def prompt(chat, question),
    do: ids(chat, "<|im_start|>user\n#{question}<|im_end|>\n<|im_start|>assistant\n")

  @doc "The id that ends a reply."
  @spec end_id(t()) :: non_neg_integer()
  def end_id(chat), do: hd(ids(chat, "<|im_end|>"))

  @doc "How many tokens the cache holds."
  @spec context() :: pos_integer()
  def context, do: @context

  @doc "How many tokens each entry takes, longest first."
  @spec lengths() :: [pos_integer()]
  def lengths, do: Keyword.values(@lengths)

  defp ids(chat, text),
    do: Nx.to_flat_list(Bumblebee.apply_tokenizer(chat.tokenizer, text)["input_ids"])

  # Bumblebee caches each head of keys and values once for every query head that reads it.
  defp heads(cache, fun),
    do: Composite.traverse(cache, &if(Nx.rank(&1) == 4, do: fun.(&1), else: &1))

  defp once(tensor, times), do: tensor[[.., .., 0..-1//times]]

  defp repeated(%{shape: {batch, length, count, size}} = tensor, times) do
    tensor
    |> Nx.broadcast({batch, length, count, times, size}, axes: [0, 1, 2, 4])
    |> Nx.reshape({batch, length, count * times, size})
  end

  # All that an app needs to turn ids into text: token `i` is `text[starts[i]..starts[i + 1]]`.
  defp tables(%{model: model, tokenizer: tokenizer} = chat) do
    bytes = bytes_by_letter()

    tokens =
      for id <- 0..(model.spec.vocab_size - 1) do
        token = Bumblebee.Tokenizer.id_to_token(tokenizer, id)
        for <<letter::utf8 <- token>>, into: <<>>, do: <<Map.fetch!(bytes, letter)>>
      end

    %{
      text: Nx.from_binary(Enum.join(tokens), :u8),
      starts: Nx.s32([0 | Enum.scan(tokens, 0, &(byte_size(&1) + &2))]),
      end_id: end_id(chat)
    }
  end

  # A byte-level vocabulary writes each byte that is no visible letter as one from 256 on.
  defp bytes_by_letter do
    {visible, hidden} = Enum.split_with(0..255, &(&1 in ?!..?~ or (&1 > 160 and &1 != 173)))
    Map.new(Enum.zip(visible, visible) ++ Enum.zip(256..511, hidden))
  end
end
