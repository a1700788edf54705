defmodule Bench.ResnetTest do
  use ExUnit.Case

  alias Bench.{Agreement, Input, Peer, Pretrained}

  test "logits of an image that the featurizer resized are JAX's" do
    model = Pretrained.load(:resnet50)
    {:ok, featurizer} = Bumblebee.load_featurizer(Pretrained.repository(:resnet50))
    [image] = Peer.generate([Input.integers({301, 417, 3}, 0..255, :u8)])
    %{"pixel_values" => pixels} = Bumblebee.apply_featurizer(featurizer, image)
    reference = Peer.bind("resnet.resnet50", [pixels])

    # Later calls read weights that the first ones folded and packed.
    for _call <- 1..3 do
      logits = ExCubecl.jit_apply(Pretrained.logits(model), [model.params, pixels])
      assert Agreement.check!(reference, logits) == :ok
    end
  end
end
