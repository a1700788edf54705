defmodule Bench.Agreement do
  @moduledoc "Checks that ExCubecl and a peer give the same values."

  alias Bench.{Peer, Program}

  # A peer's narrow model may be rougher than ours. It need only show that it is the same model.
  @peer_slack 10

  @doc """
  Raises unless the outputs pass a program's check. Gives our distance from the f32 result and
  then each peer's, if the check measures that.
  """
  @spec distances!(Program.check(), [Nx.Tensor.t()], Nx.Container.t(), [Peer.call()]) :: [float()]
  def distances!(:same, inputs, outputs, calls),
    do: distances!({:within, nil}, inputs, outputs, calls)

  def distances!({:within, tolerance}, _inputs, outputs, calls) do
    Enum.each(calls, &check!(&1, outputs, tolerance))
    []
  end

  def distances!({:near_f32, measure, limit}, inputs, outputs, calls) do
    peers = for call <- calls, do: {"a peer's", Peer.outputs(call), @peer_slack * limit}

    for {whose, [output | _], limit} <- [{"our", Peer.leaves(outputs), limit} | peers] do
      [distance] = measure |> Peer.evaluate(inputs ++ [output]) |> Enum.map(&Nx.to_number/1)

      unless is_number(distance) and distance <= limit,
        do: raise("#{whose} #{measure} from the f32 result is #{distance}, over #{limit}")

      distance
    end
  end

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
