defmodule ExCubecl.GuidesTest do
  use ExUnit.Case, async: true

  doctest_file("README.md")
  doctest_file("docs/getting_started.md")
  doctest_file("docs/tensors.md")
  doctest_file("docs/from_exla.md")
end
