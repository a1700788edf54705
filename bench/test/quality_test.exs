defmodule Bench.QualityTest do
  # What quantised models lose, on real text. Each test prints its figures.
  use ExUnit.Case

  alias Bench.{Peer, Pretrained}

  # Each window starts with an empty context, and every token but its first is scored.
  @windows {8, 512}

  setup_all do
    [windows, _mask] = Peer.generate(Pretrained.prose(:smollm2, @windows))
    %{windows: windows, exact: perplexity(windows, :f32)}
  end

  test "SmolLM2's perplexity in f32 is llama.cpp's", %{windows: windows, exact: exact} do
    theirs = llama_perplexity(windows, "F32")
    show("SmolLM2's perplexity", f32: exact, "llama.cpp F32": theirs)
    # llama.cpp keeps keys and values in f16.
    assert abs(exact / theirs - 1) <= 0.002
  end

  test "in 8 bits it is within 2% of f32's", %{windows: windows, exact: exact} do
    {ours, theirs} = {perplexity(windows, {:bits, 8}), llama_perplexity(windows, "Q8_0")}
    show("SmolLM2's perplexity", "8 bits": ours, "llama.cpp Q8_0": theirs)
    assert abs(ours / exact - 1) <= 0.02
  end

  test "in 4 bits it is no worse than llama.cpp's Q4_0", %{windows: windows} do
    {ours, theirs} = {perplexity(windows, {:bits, 4}), llama_perplexity(windows, "Q4_0")}
    show("SmolLM2's perplexity", "4 bits": ours, "llama.cpp Q4_0": theirs)
    assert ours <= theirs
  end

  test "MiniLM's embeddings in 8 bits have a cosine of 0.99 or more with f32's" do
    {:ok, tokenizer} = Bumblebee.load_tokenizer(Pretrained.repository(:minilm))
    tokenizer = Bumblebee.configure(tokenizer, length: 128)
    tokens = Bumblebee.apply_tokenizer(tokenizer, Pretrained.paragraphs())
    inputs = [tokens["input_ids"], tokens["attention_mask"]]

    {model, options} = Pretrained.load_as(:minilm, {:bits, 8})
    hidden = ExCubecl.jit_apply(Pretrained.hidden_states(model), [model.params | inputs], options)
    [onnx] = "ort.minilm" |> Peer.bind(inputs, int8: true) |> Peer.outputs()
    [ours, theirs] = for states <- [hidden, onnx], do: least_cosine(inputs, states)

    show("MiniLM's least cosine with f32", "8 bits": ours, "ONNX Runtime int8": theirs)
    assert ours >= 0.99
  end

  defp least_cosine(inputs, hidden) do
    [distance] = Peer.evaluate("ort.cosine_distance", inputs ++ [hidden])
    1 - Nx.to_number(distance)
  end

  defp perplexity(windows, form) do
    {model, options} = Pretrained.load_as(:smollm2, form)
    logits_of = Pretrained.text_logits(model)

    surprise =
      ExCubecl.jit(
        fn params, window ->
          {given, following} = {window[[.., 0..-2//1]], window[[.., 1..-1//1]]}
          logits = logits_of.(params, given, Nx.broadcast(1, given))
          picked = Nx.take_along_axis(logits, Nx.new_axis(following, 2), axis: 2)
          logits |> Nx.logsumexp(axes: [2], keep_axes: true) |> Nx.subtract(picked)
        end,
        options
      )

    windows |> Nx.to_batched(1) |> Enum.map(&surprise.(model.params, &1)) |> exp_of_mean()
  end

  defp llama_perplexity(windows, encoding),
    do:
      "llama.surprise"
      |> Peer.bind([windows], encoding: encoding)
      |> Peer.outputs()
      |> exp_of_mean()

  defp exp_of_mean(tensors) do
    values = Enum.flat_map(tensors, &Nx.to_flat_list/1)
    :math.exp(Enum.sum(values) / length(values))
  end

  defp show(measure, figures) do
    figures =
      Enum.map_join(figures, ", ", fn {name, value} -> "#{name} #{Float.round(value, 4)}" end)

    IO.puts("\n#{measure}: #{figures}")
  end
end
