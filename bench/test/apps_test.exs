Code.require_file("../../test/nx/support/guide.ex", __DIR__)

defmodule Bench.AppsTest do
  use ExUnit.Case

  alias ExCubecl.Test.Guide

  @guide Path.expand("../../docs/apps.md", __DIR__)

  @tag :tmp_dir
  test "the Elixir of docs/apps.md runs", %{tmp_dir: folder} do
    blocks = for {code, line} <- Guide.blocks(@guide, "elixir"), do: {from_downloads(code), line}
    assert Guide.run(blocks, @guide, folder) == :ok
    File.rm_rf!(folder)
  end

  defp from_downloads(code) do
    Regex.replace(~r/\{:hf, "(.*?)"\}/, code, fn _repository, name ->
      inspect({:local, Bench.Peer.download(name)})
    end)
  end
end
