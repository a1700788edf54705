defmodule Bench.Distilgpt2Test do
  use ExUnit.Case

  alias Bench.{Peer, Pretrained}

  @prompt "The best thing about functional programming is"

  setup_all do
    {:ok, tokenizer} = Bumblebee.load_tokenizer(Pretrained.repository(:distilgpt2))
    prompt = Bumblebee.apply_tokenizer(tokenizer, @prompt)["input_ids"]
    [greedy] = "gpt2.distilgpt2" |> Peer.bind([prompt]) |> Peer.outputs()
    %{model: Pretrained.load(:distilgpt2), tokenizer: tokenizer, prompt: prompt, greedy: greedy}
  end

  test "greedy tokens are JAX's", context do
    assert generate(context, [], 0) == Nx.to_list(context.greedy)
  end

  test "tokens sampled with top-k and top-p are JAX's, from the same seed", context do
    strategy = %{type: :multinomial_sampling, top_k: 40, top_p: 0.9}

    for seed <- [1, 2] do
      reference = Peer.bind("gpt2.distilgpt2_sampled", [context.prompt, Nx.s32(seed)])
      [expected] = Peer.outputs(reference)
      assert generate(context, [strategy: strategy], seed) == Nx.to_list(expected)
    end
  end

  test "a serving streams JAX's greedy text, from a padded prompt", context do
    chunks =
      context.model
      |> Bumblebee.Text.generation(context.tokenizer, Pretrained.generation_config(:distilgpt2),
        compile: [batch_size: 1, sequence_length: 16],
        defn_options: [compiler: ExCubecl],
        stream: true
      )
      |> Nx.Serving.run(@prompt)
      |> Enum.to_list()

    assert length(chunks) > 1
    assert [Enum.join(chunks)] == Bumblebee.Tokenizer.decode(context.tokenizer, context.greedy)
  end

  defp generate(%{model: model, prompt: prompt}, opts, seed) do
    model
    |> Pretrained.new_tokens(Pretrained.generation_config(:distilgpt2, opts))
    |> ExCubecl.jit_apply([model.params, prompt, Nx.s64([seed])])
    |> Nx.to_list()
  end
end
