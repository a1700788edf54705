defmodule ExCubecl.Ops do
  @moduledoc false
  # The table from Nx's callbacks and blocks to the ops of a trace. Expression nodes have the same
  # arguments as backend callbacks, so the tracer and the backend both read it.

  alias ExCubecl.Type
  alias Nx.Block
  alias Nx.Tensor, as: T

  @typedoc "A `TraceOp` of the native frontend."
  @type op :: atom() | tuple()

  @typedoc "An integer is an index, which stands for an s64 scalar."
  @type operand :: T.t() | integer()

  # The callbacks whose arguments are all operands, by arity, apart from the IR's elementwise ops.
  @plain %{
    0 => [eye: :eye],
    1 =>
      Enum.map(~w(conjugate imag is_nan is_infinity as_type bitcast reshape)a, &{&1, &1}) ++
        [real: :as_type],
    2 => [
      quotient: {:binary, :divide},
      logical_and: {:logical, :bitwise_and},
      logical_or: {:logical, :bitwise_or},
      logical_xor: {:logical, :bitwise_xor}
    ],
    3 => [select: :select, clip: :clip]
  }

  @reductions [sum: :sum, product: :product, reduce_min: :min, reduce_max: :max]
  @windows [window_sum: :sum, window_product: :product, window_min: :min, window_max: :max]

  @scans [
    {Block.CumulativeSum, :sum},
    {Block.CumulativeProduct, :product},
    {Block.CumulativeMin, :min},
    {Block.CumulativeMax, :max}
  ]

  @plain_blocks [
    {Block.TopK, :top_k},
    {Block.LinAlg.QR, :qr},
    {Block.LinAlg.LU, :lu},
    {Block.LinAlg.Cholesky, :cholesky},
    {Block.LinAlg.Solve, :solve},
    {Block.LinAlg.Determinant, :determinant}
  ]

  @doc "The op for a callback, given its arguments after `out`, and the op's operands."
  @spec callback(atom(), list()) :: {op(), [operand()]}
  for {arity, ops} <- @plain, {name, op} <- ops do
    operands = Macro.generate_arguments(arity, __MODULE__)
    def callback(unquote(name), unquote(operands)), do: {unquote(op), unquote(operands)}
  end

  def callback(name, [a, b]) when name in ~w(equal not_equal less less_equal)a,
    do: {{:compare, name, Type.stored(Nx.Type.merge(a.type, b.type))}, [a, b]}

  def callback(:greater, [a, b]), do: callback(:less, [b, a])
  def callback(:greater_equal, [a, b]), do: callback(:less_equal, [b, a])
  def callback(:iota, [axis]), do: {{:iota, axis}, []}
  def callback(:squeeze, [a, _axes]), do: {:reshape, [a]}
  def callback(:broadcast, [a, _shape, axes]), do: {{:broadcast, axes}, [a]}
  def callback(name, [a, axes]) when name in [:transpose, :reverse], do: {{name, axes}, [a]}
  def callback(:pad, [a, fill, config]), do: {{:pad, config}, [a, fill]}
  def callback(name, [parts, axis]) when name in [:concatenate, :stack], do: {{name, axis}, parts}

  def callback(:slice, [a, starts, lengths, strides]),
    do: {{:slice, lengths, strides}, [a | starts]}

  def callback(:put_slice, [a, starts, update]), do: {:put_slice, [a, update | starts]}
  def callback(:gather, [a, indices, opts]), do: {{:gather, opts[:axes]}, [a, indices]}

  def callback(name, [a, indices, updates, opts]) when name in [:indexed_add, :indexed_put],
    do: {{name, opts[:axes]}, [a, indices, updates]}

  for {name, reduction} <- @reductions do
    def callback(unquote(name), [a, opts]),
      do: {{:reduce, unquote(reduction), axes(a, opts)}, [a]}
  end

  def callback(name, [a, opts]) when name in [:all, :any], do: {{name, axes(a, opts)}, [a]}

  for {name, extreme} <- [argmin: :min, argmax: :max] do
    def callback(unquote(name), [a, opts]),
      do: {{:arg_extreme, unquote(extreme), opts[:axis], opts[:tie_break] == :high}, [a]}
  end

  for {name, reduction} <- @windows do
    def callback(unquote(name), [a, sizes, opts]),
      do: {{:window, unquote(reduction), window(sizes, opts)}, [a]}
  end

  for {name, extreme} <- [window_scatter_min: :min, window_scatter_max: :max] do
    def callback(unquote(name), [a, source, initial, sizes, opts]),
      do: {{:window_scatter, unquote(extreme), window(sizes, opts)}, [a, source, initial]}
  end

  def callback(name, [a, opts]) when name in [:sort, :argsort],
    do: {{name, opts[:axis], opts[:direction] == :desc}, [a]}

  def callback(:dot, [a, contract_a, batch_a, b, contract_b, batch_b]),
    do: {{:dot, contract_a, batch_a, contract_b, batch_b}, [a, b]}

  def callback(:conv, [input, kernel, opts]) do
    axes = padded([opts[:strides], opts[:input_dilation], opts[:kernel_dilation]], opts)
    orders = {opts[:input_permutation], opts[:kernel_permutation], opts[:output_permutation]}
    {{:conv, axes, opts[:feature_group_size], opts[:batch_group_size], orders}, [input, kernel]}
  end

  def callback(name, [a, opts]) when name in [:fft, :ifft],
    do: {{:fft, opts[:axis], name == :ifft}, [a]}

  def callback(:triangular_solve, [a, b, opts]),
    do: {{:triangular_solve, !!opts[:lower], !!opts[:left_side], opts[:transform_a]}, [a, b]}

  # The IR's table of elementwise ops has Nx's names, and refuses one that it lacks.
  def callback(name, [%T{}] = operands), do: {{:unary, name}, operands}
  def callback(name, [%T{}, %T{}] = operands), do: {{:binary, name}, operands}

  def callback(name, args) do
    raise ArgumentError,
          "ExCubecl does not know the operation #{name} of #{length(args)} arguments, " <>
            "which may be from a newer Nx than it supports"
  end

  @doc "The op for a block whose operands are its arguments, or `nil` if its default is to be used."
  @spec block(struct(), list()) :: op() | nil
  for {module, op} <- @plain_blocks do
    def block(%unquote(module){}, _args), do: unquote(op)
  end

  def block(%Block.LinAlg.Eigh{eps: eps}, _args), do: {:eigh, Nx.to_number(eps) / 1}
  def block(%Block.LinAlg.SVD{full_matrices?: full?}, _args), do: {:svd, !!full?}
  def block(%Block.CumulativeProduct{}, [%{type: {:c, _bits}}]), do: nil

  for {module, reduction} <- @scans do
    def block(%unquote(module){axis: axis, reverse: reverse?}, _args),
      do: {:cumulative, unquote(reduction), axis, !!reverse?}
  end

  def block(%Block.Take{axis: axis}, _args), do: {:take, axis}
  def block(%Block.TakeAlongAxis{axis: axis}, _args), do: {:take_along_axis, axis}
  def block(%Block.RFFT{axis: axis, length: length}, _args), do: {:real_fft, axis, length, false}
  def block(%Block.IRFFT{axis: axis, length: length}, _args), do: {:real_fft, axis, length, true}
  def block(_struct, _args), do: nil

  @doc "The axes that a reduction's options name."
  @spec axes(T.t(), keyword()) :: [non_neg_integer()]
  def axes(tensor, opts), do: opts[:axes] || Nx.axes(tensor)

  @doc "The size, stride, dilation and padding of each axis of a window."
  @spec window(tuple(), keyword()) :: [tuple()]
  def window(sizes, opts) do
    dilations = opts[:window_dilations] || List.duplicate(1, tuple_size(sizes))
    padded([Tuple.to_list(sizes), opts[:strides], dilations], opts)
  end

  defp padded(columns, opts) do
    Enum.zip_with([opts[:padding] | columns], fn [{low, high}, a, b, c] ->
      {a, b, c, low, high}
    end)
  end
end
