defmodule Bench.Agreement do
  @moduledoc "Checks that ExCubecl and a peer give the same values."

  alias Bench.Peer

  @doc """
  Raises unless each output is within `tolerance` of the peer's, relative to the largest of
  the peer's values. The default is the tolerance of the least precise output type.
  """
  @spec check!(Peer.call(), Nx.Container.t(), float() | nil) :: :ok
  def check!(call, outputs, tolerance \\ nil) do
    tolerance = tolerance || outputs |> Peer.leaves() |> Enum.map(&tolerance/1) |> Enum.max()

    for {%{error: error, scale: scale}, index} <- Enum.with_index(Peer.compare(call, outputs)),
        error > tolerance * scale do
      raise "output #{index} is #{error} from the peer's, whose largest value is #{scale}"
    end

    :ok
  end

  defp tolerance(%{type: {kind, _bits}}) when kind in [:s, :u], do: 0
  defp tolerance(%{type: type}) when type in [f: 64, c: 128], do: 1.0e-10
  defp tolerance(%{type: type}) when type in [f: 32, c: 64], do: 1.0e-4
  # Four units in the last place of a bf16.
  defp tolerance(%{type: {_kind, 16}}), do: 4 / 128
end
