defmodule Bench.Pretrained do
  @moduledoc "The Bumblebee models that are timed and checked, read from the peer's downloads."

  alias Bumblebee.Text.Generation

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

  @spec repository(name()) :: Bumblebee.repository()
  def repository(name), do: {:local, Bench.Peer.download(Map.fetch!(@repositories, name))}

  @doc "Loads a model onto `ExCubecl.Backend`, unless `opts` name another backend."
  @spec load(name(), keyword()) :: Bumblebee.model_info()
  def load(name, opts \\ []) do
    opts = Keyword.put_new(opts, :backend, ExCubecl.Backend)
    {:ok, model_info} = Bumblebee.load_model(repository(name), opts)
    model_info
  end

  @doc "MiniLM's hidden states as a function of parameters, token ids and attention mask."
  @spec hidden_states(Bumblebee.model_info()) :: fun()
  def hidden_states(%{model: model}) do
    {_init, predict} = Axon.build(model)
    &predict.(&1, %{"input_ids" => &2, "attention_mask" => &3}).hidden_state
  end

  @doc "ResNet's logits as a function of parameters and images."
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
end
