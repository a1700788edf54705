defmodule ExCubecl.OpsTest do
  use ExUnit.Case, async: true
  use ExCubecl.Test.OpCases, device: :cpu
end
