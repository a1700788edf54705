defmodule Bench.WhisperTest do
  use ExUnit.Case

  alias Bench.{Agreement, Peer, Pretrained}

  # Start of transcript, English, transcribe, no timestamps.
  @prompt [50_258, 50_259, 50_359, 50_363]
  @new_tokens 8

  setup_all do
    {:ok, featurizer} = Bumblebee.load_featurizer(Pretrained.repository(:whisper))
    [audio] = "whisper.melody" |> Peer.bind([]) |> Peer.outputs()
    %{model: Pretrained.load(:whisper), featurizer: featurizer, audio: audio}
  end

  test "log-mel features are NumPy's", %{featurizer: featurizer, audio: audio} do
    features = Bumblebee.apply_featurizer(featurizer, audio)
    assert Agreement.check!(Peer.bind("whisper.features", [audio]), features) == :ok
  end

  test "logits are JAX's", %{model: model, audio: audio} do
    [features] = "whisper.features" |> Peer.bind([audio]) |> Peer.outputs()
    ids = Nx.u32([@prompt])
    inputs = %{"input_features" => features, "decoder_input_ids" => ids}
    %{logits: logits} = Axon.predict(model.model, model.params, inputs, compiler: ExCubecl)
    assert Agreement.check!(Peer.bind("whisper.logits", [features, ids]), logits) == :ok
  end

  test "a serving transcribes as JAX does", %{model: model, featurizer: featurizer, audio: audio} do
    {:ok, tokenizer} = Bumblebee.load_tokenizer(Pretrained.repository(:whisper))
    {:ok, config} = Bumblebee.load_generation_config(Pretrained.repository(:whisper))
    # Bumblebee counts the forced part of the prompt among the new tokens. The audio has no
    # speech, so without a minimum the model would stop after one word.
    total = length(@prompt) + @new_tokens
    config = Bumblebee.configure(config, min_length: total, max_new_tokens: total - 1)

    %{chunks: [%{text: text}]} =
      model
      |> Bumblebee.Audio.speech_to_text_whisper(featurizer, tokenizer, config,
        language: "en",
        defn_options: [compiler: ExCubecl]
      )
      # The serving frees the tensor that it is given.
      |> Nx.Serving.run(Nx.backend_copy(audio, Nx.BinaryBackend))

    reference = Peer.bind("whisper.transcribe", [audio, Nx.s32(@prompt), Nx.s32(@new_tokens)])
    [ids] = Peer.outputs(reference)
    assert text == Bumblebee.Tokenizer.decode(tokenizer, ids)
  end
end
