defmodule Bench.Pretrained do
  @moduledoc "The Bumblebee models that are timed and checked, read from the peer's downloads."

  alias Bench.Input
  alias Bumblebee.Text.Generation
  alias Nx.Defn.Composite

  @text Path.expand("../../texts/pride_and_prejudice.txt", __DIR__)

  @repositories %{
    minilm: "sentence-transformers/all-MiniLM-L6-v2",
    distilgpt2: "distilbert/distilgpt2",
    resnet50: "microsoft/resnet-50",
    whisper: "openai/whisper-tiny",
    smollm2: "HuggingFaceTB/SmolLM2-135M-Instruct",
    flan_t5: "google/flan-t5-small",
    vit: "google/vit-base-patch16-224",
    reranker: "cross-encoder/ms-marco-MiniLM-L6-v2"
  }

  # `peer/gpt2.py` generates as many.
  @new_tokens 24

  @type name ::
          :minilm | :distilgpt2 | :resnet50 | :whisper | :smollm2 | :flan_t5 | :vit | :reranker

  @typedoc "A type, f32 weights with products in bf16, or quantised weights."
  @type form :: :f32 | :bf16 | :bf16_precision | {:bits, 8 | 4}

  @spec repository(name()) :: Bumblebee.repository()
  def repository(name), do: {:local, Bench.Peer.download(Map.fetch!(@repositories, name))}

  @doc "Loads a model onto `ExCubecl.Backend`, unless `opts` name another backend."
  @spec load(name(), keyword()) :: Bumblebee.model_info()
  def load(name, opts \\ []) do
    opts = Keyword.put_new(opts, :backend, ExCubecl.Backend)
    {:ok, model_info} = Bumblebee.load_model(repository(name), opts)
    model_info
  end

  @doc "Loads a model in a form, and gives the compiler's options that go with it."
  @spec load_as(name(), form()) :: {Bumblebee.model_info(), keyword()}
  def load_as(name, :f32), do: {load(name), []}
  def load_as(name, :bf16), do: {load(name, type: :bf16), []}
  def load_as(name, :bf16_precision), do: {load(name), precision: :bf16}

  def load_as(name, {:bits, bits}),
    do: {Map.update!(load(name), :params, &ExCubecl.quantize(&1, bits: bits)), precision: :int8}

  @doc "The paragraphs of the text that `prose/2` reads."
  @spec paragraphs() :: [String.t()]
  def paragraphs, do: @text |> File.read!() |> String.split("\n", trim: true)

  @doc "The ids and attention mask of as much English prose as fills the shape, row after row."
  @spec prose(name(), {pos_integer(), pos_integer()}) :: [Input.t()]
  def prose(name, shape) do
    ids = fn ->
      {:ok, tokenizer} = Bumblebee.load_tokenizer(repository(name))
      ids = Bumblebee.apply_tokenizer(tokenizer, File.read!(@text))["input_ids"]
      ids |> Nx.to_flat_list() |> Enum.take(Tuple.product(shape))
    end

    [Input.given(shape, :u32, ids), Input.integers(shape, 1..1, :u32)]
  end

  @doc "MiniLM's hidden states as a function of parameters, token ids and attention mask."
  @spec hidden_states(Bumblebee.model_info()) :: fun()
  def hidden_states(model), do: text_output(model, :hidden_state)

  @doc "A text model's logits as a function of parameters, token ids and attention mask."
  @spec text_logits(Bumblebee.model_info()) :: fun()
  def text_logits(model), do: text_output(model, :logits)

  @doc """
  The first step of generating, as a function of parameters, a prompt's ids and its attention mask.
  It gives the next token's logits and the cache.
  """
  @spec next_logits(Bumblebee.model_info()) :: fun()
  def next_logits(%{model: model, spec: spec, params: params}) do
    {_init, predict} = Axon.build(model)
    %{type: type} = params |> Bench.Peer.leaves() |> hd()

    fn params, %{shape: {batch, length}} = ids, mask ->
      cache =
        spec
        |> Generation.init_cache(batch, length + 1, text(ids, mask))
        |> Composite.traverse(&if(Nx.Type.float?(&1.type), do: Nx.as_type(&1, type), else: &1))

      outputs = predict.(params, Map.put(text(ids, mask), "cache", cache))
      {outputs.logits[[.., -1]], outputs.cache}
    end
  end

  @doc "An image classifier's logits as a function of parameters and images."
  @spec logits(Bumblebee.model_info()) :: fun()
  def logits(%{model: model}) do
    {_init, predict} = Axon.build(model)
    &predict.(&1, %{"pixel_values" => &2}).logits
  end

  @doc "A model's settings for generating, by default #{@new_tokens} tokens and greedily."
  @spec generation_config(name(), keyword()) :: Bumblebee.Text.GenerationConfig.t()
  def generation_config(name, opts \\ []) do
    {:ok, config} = Bumblebee.load_generation_config(repository(name))
    Bumblebee.configure(config, Keyword.put_new(opts, :max_new_tokens, @new_tokens))
  end

  @doc "The new tokens as a function of parameters, a prompt's ids and a seed."
  @spec new_tokens(Bumblebee.model_info(), Bumblebee.Text.GenerationConfig.t()) :: fun()
  def new_tokens(%{model: model, spec: spec}, config) do
    generate = Generation.build_generate(model, spec, config)
    &generate.(&1, %{"input_ids" => &2, "seed" => &3}).token_ids
  end

  @doc """
  Exactly `count` greedy tokens, with no token that ends the text. They are a function of parameters
  and either Whisper's features, or a prompt's ids and its attention mask.
  """
  @spec greedy_tokens(Bumblebee.model_info(), name(), pos_integer()) :: fun()
  def greedy_tokens(%{model: model, spec: spec}, name, count) do
    config = generation_config(name, max_new_tokens: count)

    config = %{
      config
      | eos_token_id: nil,
        pad_token_id: config.pad_token_id || config.eos_token_id
    }

    generate = Generation.build_generate(model, spec, config)
    tokens = &generate.(&1, Map.put(&2, "seed", Nx.s64([0]))).token_ids

    if name == :whisper,
      do: &tokens.(&1, %{"input_features" => &2}),
      else: &tokens.(&1, text(&2, &3))
  end

  defp text_output(%{model: model}, key) do
    {_init, predict} = Axon.build(model)
    &Map.fetch!(predict.(&1, text(&2, &3)), key)
  end

  defp text(ids, mask), do: %{"input_ids" => ids, "attention_mask" => mask}
end
