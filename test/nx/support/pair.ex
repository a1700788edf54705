defmodule ExCubecl.Test.Pair do
  @moduledoc "A container whose tensors are not in the order of its fields' names."

  @derive {Nx.Container, containers: [:second, :first]}
  defstruct [:first, :second]

  @type t :: %__MODULE__{first: Nx.Container.t(), second: Nx.Container.t()}
end
