defmodule ExCubecl.Defn.Twins do
  @moduledoc false
  # Nx differentiates `eigh` with a second copy of its default implementation, but against cotangents
  # that come from the block's results. The gradient is right only if both give the eigenvectors the
  # same signs, and no other algorithm gives those of Nx's. So the tracer takes each result of such a
  # copy, its twin, from the block.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T

  # Nx's own type for a tensor leaves no room for the fields of an expression.
  @typep expression :: struct()

  @doc "Whether the gradient of this kind of block may hold twins that differ from its results."
  @spec possible?(struct()) :: boolean()
  def possible?(struct), do: is_struct(struct, Nx.Block.LinAlg.Eigh)

  @doc "The block, and the index of its result, whose elements the node computes again."
  @spec find([expression()], expression()) :: {expression(), non_neg_integer()} | nil
  def find([], _node), do: nil

  def find([%T{data: %Expr{args: [_struct, [operand], default, _fun]}} = block | blocks], node) do
    index = Enum.find_index(Tuple.to_list(default), &same?(source(&1), node, operand))
    if index, do: {block, index}, else: find(blocks, node)
  end

  # The node that computes a result's elements.
  defp source(%T{data: %Expr{op: :reshape, args: [tensor]}}), do: source(tensor)

  defp source(%T{data: %Expr{op: :elem, args: [%T{data: %Expr{op: :metadata} = tuple}, index]}}),
    do: tuple.args |> hd() |> elem(index) |> source()

  defp source(tensor), do: tensor

  # Whether the node is the pattern with `operand` for its parameter.
  defp same?(%T{data: %Expr{op: :parameter}}, %T{data: %Expr{id: id}}, operand),
    do: id == operand.data.id

  defp same?(%T{data: %Expr{op: op}} = pattern, %T{data: %Expr{op: op}} = node, operand) do
    {pattern.type, pattern.shape} == {node.type, node.shape} and
      same?(outer_args(pattern.data), outer_args(node.data), operand)
  end

  defp same?(%T{data: %Expr{}}, _node, _operand), do: false

  defp same?([pattern | patterns], [node | nodes], operand),
    do: same?(pattern, node, operand) and same?(patterns, nodes, operand)

  defp same?(patterns, nodes, operand) when is_tuple(patterns) and is_tuple(nodes),
    do: same?(Tuple.to_list(patterns), Tuple.to_list(nodes), operand)

  defp same?(pattern, node, _operand), do: pattern === node

  # Bodies have parameters of their own, and what surrounds them is enough to tell a copy.
  defp outer_args(%Expr{op: :while, args: [initial | _]}), do: [initial]
  defp outer_args(%Expr{op: :block, args: [struct, args | _]}), do: [struct, args]
  defp outer_args(%Expr{args: args}), do: args
end
