defmodule Bench.MinilmTest do
  use ExUnit.Case

  alias Bench.{Peer, Pretrained}

  @sentences ["A compiler turns a graph into kernels.", "The cat sat on the mat, and stayed."]

  setup_all do
    {:ok, tokenizer} = Bumblebee.load_tokenizer(Pretrained.repository(:minilm))
    tokens = Bumblebee.apply_tokenizer(Bumblebee.configure(tokenizer, length: 32), @sentences)
    %{inputs: [tokens["input_ids"], tokens["attention_mask"]]}
  end

  for device <- [:cpu, :gpu] do
    @tag device
    test "hidden states on the #{device} are within 1e-4 of ONNX Runtime's", %{inputs: inputs} do
      model = Pretrained.load(:minilm, backend: {ExCubecl.Backend, device: unquote(device)})
      encode = ExCubecl.jit(Pretrained.hidden_states(model), device: unquote(device))
      reference = Peer.bind("ort.minilm", inputs)

      # Later calls read weights that the first ones packed and cached.
      for _call <- 1..3 do
        assert [%{error: error}] = Peer.compare(reference, apply(encode, [model.params | inputs]))
        assert error <= 1.0e-4
      end
    end
  end

  test "is at most 60 kernels" do
    model = Pretrained.load(:minilm)
    tokens = Nx.template({1, 128}, :u32)

    explanation =
      ExCubecl.explain(Pretrained.hidden_states(model), [model.params, tokens, tokens])

    assert length(explanation.kernels) <= 60
  end
end
