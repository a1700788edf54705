defmodule ExCubecl.TestDevices do
  @moduledoc false

  @doc "The CPU, and the best GPU if there is one."
  @spec all() :: [ExCubecl.Device.t(), ...]
  def all, do: Enum.take(ExCubecl.Device.all(), 2)
end
