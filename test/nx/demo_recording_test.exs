Code.require_file("../../examples/support/transformer_block.exs", __DIR__)

defmodule ExCubecl.DemoRecordingTest do
  use ExUnit.Case, async: true

  alias Examples.TransformerBlock

  @recording Path.expand("../../examples/support/transformer_block.graph", __DIR__)

  @tag :tmp_dir
  test "the demo's recorded graph is what its source traces to", %{tmp_dir: folder} do
    fresh = Path.join(folder, "fresh.graph")
    ExCubecl.Recording.record(&TransformerBlock.forward/4, TransformerBlock.templates(), fresh)
    assert File.read!(fresh) == File.read!(@recording), "it is stale: run `make record-demo`"
  end
end
