defmodule ExCubecl.Quantized do
  @moduledoc false
  # The form of a quantised tensor, whose storage holds u32 words of codes and scales.
  #
  # The form fixes the value of each element in flat order, so it outlasts a reshape. A program is
  # compiled for the forms of its arguments, and decodes them as it reads them.

  alias ExCubecl.Type
  alias Nx.Tensor, as: T

  @typedoc """
  The bits of a code; the sizes of the axis across the blocks and of the one along them; whether
  the latter is the last; and the type that elements are rounded to.
  """
  @type t :: {4 | 8, pos_integer(), pos_integer(), boolean(), :f32 | :f16 | :bf16}

  @typedoc "The forms of the quantised tensors in a list, by index."
  @type forms :: [{non_neg_integer(), t()}]

  @doc "The form of a matrix whose blocks run along `axis`."
  @spec new(T.t(struct()), 4 | 8, 0 | 1) :: t()
  def new(%T{shape: shape, type: type}, bits, axis),
    do: {bits, elem(shape, 1 - axis), elem(shape, axis), axis == 1, Type.stored(type)}

  @doc "A word holds two scales or 32 bits of codes, for 16 lines and 64 steps at a time."
  @spec word_count(t()) :: pos_integer()
  def word_count({bits, lines, depth, _last?, _dtype}),
    do: div(lines + 15, 16) * 16 * div(depth + 63, 64) * (1 + 2 * bits)

  @doc "The form of the same words as the transpose of a tensor of this shape, if there is one."
  @spec transpose(t(), tuple()) :: t() | nil
  def transpose({_bits, lines, depth, last?, _dtype} = form, shape) do
    matrix = if last?, do: {lines, depth}, else: {depth, lines}
    if shape == matrix, do: put_elem(form, 3, not last?)
  end

  @doc "The form of the same words once a tensor of type `from` is cast to `to`, if there is one."
  @spec cast(t(), Nx.Type.t(), Nx.Type.t()) :: t() | nil
  def cast({_bits, _lines, _depth, _last?, dtype} = form, from, to) do
    cond do
      to not in types() -> nil
      to == {:f, 32} or to == from or Type.stored(to) == dtype -> form
      dtype == :f32 -> put_elem(form, 4, Type.stored(to))
      true -> nil
    end
  end

  @doc "The types that a quantised tensor may have."
  @spec types() :: [Nx.Type.t(), ...]
  def types, do: [f: 32, f: 16, bf: 16]

  @spec among([term()]) :: forms()
  def among(operands), do: among(operands, 0)

  defp among([%T{data: %{quantized: form}} | rest], index) when form != nil,
    do: [{index, form} | among(rest, index + 1)]

  defp among([_dense | rest], index), do: among(rest, index + 1)
  defp among([], _index), do: []

  @doc "The trace, for inputs in these forms."
  @spec taking(tuple(), forms()) :: tuple()
  def taking(trace, []), do: trace
  def taking({inputs, nodes, results}, forms), do: {inputs, nodes, results, forms}

  @doc """
  Takes out the results that are only quantised inputs, as a training step's frozen weights are, so
  that they need not be decoded. Gives the index of each such result, with that of its input.
  """
  @spec without_echoes(tuple(), forms()) :: {tuple(), [{non_neg_integer(), non_neg_integer()}]}
  def without_echoes({inputs, nodes, results}, forms) do
    {makers, _count} =
      Enum.map_reduce(nodes, 0, fn {op, _operands, types}, at ->
        {if(types != [], do: {at, op}, else: {nil, op}), at + length(types)}
      end)

    {makers, forms} = {Map.new(makers), Map.new(forms)}

    echoes =
      for {value, index} <- Enum.with_index(results),
          {:parameter, input} when is_map_key(forms, input) <- [makers[value]],
          do: {index, input}

    kept =
      List.foldr(echoes, results, fn {index, _input}, kept -> List.delete_at(kept, index) end)

    {{inputs, nodes, kept}, echoes}
  end
end
