defmodule Bench.Graph do
  @moduledoc """
  Records any Nx function for `peer/graph.py`, which gives XLA the ops that EXLA would.

  A block stays whole only where EXLA has a lowering of its own. Any other is Nx's default
  expression, recorded as a graph within the graph.
  """

  alias ExCubecl.Defn.{Capture, Tracer}
  alias ExCubecl.{Ops, Type}
  alias Nx.Block

  @typedoc "Nodes and results, ready to be written as JSON."
  @type t :: %{nodes: list(), results: [non_neg_integer()]}

  @doc "The graph of `fun`. Its parameters are the tensors of `args`, in flattening order."
  @spec record(fun(), [Nx.Container.t()]) :: t()
  def record(fun, args) do
    {vars, fun, _arguments, _opts} = Capture.call(fun, args, [])
    fun |> Tracer.trace(vars, all_inputs: true, block: &block/3) |> graph()
  end

  defp block(%module{} = block, args, _default)
       when module in [Block.Take, Block.TopK, Block.RFFT, Block.IRFFT],
       do: Ops.block(block, args)

  defp block(%module{} = block, [%{type: {kind, _bits}} | _] = args, _default)
       when module in [Block.LinAlg.QR, Block.LinAlg.Eigh] and kind != :c,
       do: Ops.block(block, args)

  defp block(%module{axes: axes}, _args, _default) when module in [Block.FFT2, Block.IFFT2],
    do: {:fft2, axes, module == Block.IFFT2}

  defp block(_block, _args, default) do
    traced = Tracer.trace(fn [] -> default end, [], block: &block/3)
    {:block, graph(traced), traced.positions}
  end

  defp graph(%{trace: {_inputs, nodes, results}}) do
    nodes = for {op, operands, types} <- nodes, do: [op(op), operands, Enum.map(types, &type/1)]
    %{nodes: nodes, results: results}
  end

  defp op({kind, _id, name}) when kind in [:call, :show],
    do: raise(ArgumentError, "XLA's side cannot call back into Elixir, as #{name} does")

  defp op({name, bytes}) when name in [:constant, :literal], do: [name, Base.encode64(bytes)]
  defp op(name) when is_atom(name), do: [name]
  defp op(tuple), do: plain(tuple)

  defp type({stored, complex?, shape}), do: [Type.name(Type.from_stored(stored, complex?)), shape]

  defp plain(nil), do: :null
  defp plain(tuple) when is_tuple(tuple), do: plain(Tuple.to_list(tuple))
  defp plain(list) when is_list(list), do: Enum.map(list, &plain/1)
  defp plain(other), do: other
end
