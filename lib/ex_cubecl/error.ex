defmodule ExCubecl.Error do
  @moduledoc """
  Raised when ExCubecl cannot do what was asked. `:reason` is one of:

  | Reason | Meaning |
  |---|---|
  | `:invalid` | A malformed graph, argument or file, or one beyond a limit |
  | `:deallocated` | A tensor was used after it was deallocated, transferred or donated |
  | `:out_of_memory` | The device cannot hold a tensor |
  | `:device` | A GPU is missing, failed or was lost |
  | `:unreachable` | A tensor's data is on another node, and could not be fetched |
  | `:not_loaded` | The native library did not load |
  | `:internal` | A fault in ExCubecl |
  """

  @type reason ::
          :invalid
          | :deallocated
          | :out_of_memory
          | :device
          | :unreachable
          | :not_loaded
          | :internal

  @type t :: %__MODULE__{reason: reason(), message: String.t()}

  defexception [:message, reason: :invalid]

  @doc false
  @spec within(t(), String.t()) :: t()
  def within(error, context), do: %{error | message: "#{context}: #{error.message}"}
end
