defmodule ExCubecl.Production.GuideTest do
  use ExUnit.Case, async: true

  doctest_file("docs/production.md")
end
