defmodule ExCubecl.BuildTest do
  # The PATH is the whole VM's.
  use ExUnit.Case, async: false

  alias Mix.Tasks.Compile

  @moduletag :tmp_dir

  setup %{tmp_dir: folder} do
    path = System.fetch_env!("PATH")
    System.put_env("PATH", folder)
    on_exit(fn -> System.put_env("PATH", path) end)
  end

  test "a missing cargo gets one sentence" do
    assert_raise Mix.Error, ~r/^ExCubecl needs Rust 1\.\d+ or later, .* not on the PATH\.$/, fn ->
      Compile.ExCubecl.run([])
    end
  end

  test "so does an old one", %{tmp_dir: folder} do
    cargo = Path.join(folder, "cargo")
    File.write!(cargo, "#!/bin/sh\necho 'cargo 1.63.0 (fd9c4297c 2022-07-01)'\n")
    File.chmod!(cargo, 0o755)
    assert_raise Mix.Error, ~r/or later, .* is 1\.63\.0\.$/, fn -> Compile.ExCubecl.run([]) end
  end
end
