defmodule ExCubecl.NIF do
  @moduledoc """
  A low-level function for each op, on references. Each gives `{:ok, reference}` or `{:error, reason}`.

  Every one calls Nx on `ExCubecl.Backend`, so types, shapes and options follow Nx's rules. A reference
  is a buffer, which the functions of `ExCubecl` take too. Shapes and windows are lists or tuples.

      iex> {:ok, x} = ExCubecl.NIF.new_tensor(<<1, 2, 3>>, [3], "u8")
      iex> {:ok, sum} = ExCubecl.NIF.add(x, x)
      iex> ExCubecl.NIF.read_tensor(sum)
      {:ok, <<2, 4, 6>>}
  """

  import ExCubecl.Outcome

  alias ExCubecl.{Backend, Bridge, Buffer, Type}

  @type t :: Buffer.t()

  @unary ~w(negate exp expm1 log log1p sqrt rsqrt cbrt sigmoid sin cos tan asin acos atan sinh cosh
            tanh asinh acosh atanh erf erfc erf_inv bitwise_not count_leading_zeros population_count
            conjugate real imag is_nan is_infinity abs_tensor ceil_tensor floor_tensor round_tensor
            sign_tensor)a

  @binary ~w(add subtract multiply divide quotient remainder pow atan2 max_tensor min_tensor
             bitwise_and bitwise_or bitwise_xor left_shift right_shift equal not_equal greater
             greater_equal less less_equal logical_and logical_or logical_xor)a

  @with_opts ~w(all_tensor any_tensor sum_tensor product_tensor reduce_max reduce_min argmax_tensor
                argmin_tensor sort_tensor argsort_tensor fft_tensor ifft_tensor)a

  # Each row gives functions and their arguments, by name and kind. Nx's function has the same name,
  # less any `_tensor` or `_tensors`.
  @table [
    {@unary, x: :tensor},
    {@binary, a: :tensor, b: :tensor},
    {@with_opts, x: :tensor, opts: :opts},
    {~w(window_sum window_product window_max window_min)a,
     x: :tensor, window: :shape, opts: :opts},
    {[:as_type_tensor, :bitcast_tensor], x: :tensor, type: :type},
    {[:reshape_tensor], x: :tensor, shape: :shape},
    {[:squeeze_tensor, :transpose_tensor, :reverse_tensor], x: :tensor, axes: :axes_option},
    {[:broadcast_tensor], x: :tensor, shape: :shape, axes: :axes_option},
    {[:pad_tensor], x: :tensor, value: :tensor, config: :padding},
    {[:slice_tensor], x: :tensor, starts: :tensors, lengths: :list, strides: :strides_option},
    {[:put_slice], x: :tensor, starts: :tensors, slice: :tensor},
    {[:concatenate_tensors, :stack_tensors], tensors: :tensors, axis: :axis_option},
    {[:select_tensor], pred: :tensor, a: :tensor, b: :tensor},
    {[:clip_tensor], x: :tensor, min: :tensor, max: :tensor},
    {[:gather], x: :tensor, indices: :tensor, opts: :opts},
    {[:indexed_add, :indexed_put], x: :tensor, indices: :tensor, updates: :tensor, opts: :opts},
    {[:conv], input: :tensor, kernel: :tensor, opts: :opts},
    {[:triangular_solve], a: :tensor, b: :tensor, opts: :opts},
    {[:dot_tensor],
     a: :tensor, contract_a: :list, batch_a: :list, b: :tensor, contract_b: :list, batch_b: :list},
    {[:reduce], x: :tensor, acc: :tensor, opts: :opts, fun: :fun},
    {[:window_reduce], x: :tensor, acc: :tensor, window: :shape, opts: :opts, fun: :fun},
    {[:window_scatter_max, :window_scatter_min],
     x: :tensor, source: :tensor, init: :tensor, window: :shape, opts: :opts}
  ]

  @argument_types %{
    tensor: quote(do: t() | number()),
    tensors: quote(do: [t() | number()]),
    shape: quote(do: Buffer.shape()),
    type: quote(do: Buffer.type()),
    opts: quote(do: keyword() | map()),
    list: quote(do: integer() | [integer()]),
    axes_option: quote(do: integer() | [integer()] | nil),
    strides_option: quote(do: integer() | [integer()]),
    axis_option: quote(do: integer()),
    padding: quote(do: [tuple() | [integer()]]),
    fun: quote(do: (Nx.Tensor.t(), Nx.Tensor.t() -> Nx.t()))
  }

  @doc "Loads the native library, which otherwise loads on first use."
  @spec load_nifs() :: ExCubecl.outcome()
  def load_nifs, do: with({:ok, _names} <- ExCubecl.kernels(), do: :ok)

  @doc "A tensor on the default device, from bytes as `Nx.from_binary/2` takes them."
  @spec new_tensor(bitstring(), Buffer.shape(), Buffer.type()) :: ExCubecl.outcome(t())
  def new_tensor(binary, shape, type) do
    wrap(fn ->
      binary
      |> Nx.from_binary(Type.parse!(type), backend: Backend)
      |> Nx.reshape(cast(:shape, shape))
    end)
  end

  @doc "A tensor's bytes, as `Nx.to_binary/1` gives them."
  @spec read_tensor(t()) :: ExCubecl.outcome(bitstring())
  def read_tensor(x), do: of(fn -> {:ok, Nx.to_binary(Bridge.to_tensor!(x))} end)

  @doc "A tensor's shape."
  @spec tensor_shape(t()) :: ExCubecl.outcome([non_neg_integer()])
  defdelegate tensor_shape(x), to: Buffer, as: :shape

  @doc "A tensor's type, as its value of the C enum `ex_cubecl_dtype_t`."
  @spec tensor_dtype(t()) :: ExCubecl.outcome(non_neg_integer())
  def tensor_dtype(x), do: of(fn -> {:ok, Type.code(Buffer.info!(x).type)} end)

  @doc "Frees a tensor. Any later use of it is an error."
  @spec deallocate_tensor(t()) :: ExCubecl.outcome()
  defdelegate deallocate_tensor(x), to: Buffer, as: :free

  @doc "A tensor with `value` in every element."
  @spec constant_tensor(Buffer.shape(), Buffer.type(), number() | atom() | Complex.t()) ::
          ExCubecl.outcome(t())
  def constant_tensor(shape, type, value) do
    wrap(fn -> value |> Nx.tensor(creation(type)) |> Nx.broadcast(cast(:shape, shape)) end)
  end

  @doc "See `Nx.eye/2`."
  @spec eye_tensor(Buffer.shape(), Buffer.type()) :: ExCubecl.outcome(t())
  def eye_tensor(shape, type), do: wrap(fn -> Nx.eye(cast(:shape, shape), creation(type)) end)

  @doc "See `Nx.iota/2`. With an axis of `nil`, it counts through the whole tensor."
  @spec iota_tensor(Buffer.shape(), Buffer.type(), integer() | nil) :: ExCubecl.outcome(t())
  def iota_tensor(shape, type, axis) do
    wrap(fn -> Nx.iota(cast(:shape, shape), [axis: axis] ++ creation(type)) end)
  end

  @doc "The greater of each element and zero."
  @spec relu(t()) :: ExCubecl.outcome(t())
  def relu(x), do: max_tensor(x, 0)

  for {names, arguments} <- @table, name <- names do
    module = if name == :triangular_solve, do: Nx.LinAlg, else: Nx
    function = name |> Atom.to_string() |> String.replace(~r/_tensors?$/, "") |> String.to_atom()
    variables = for {variable, _kind} <- arguments, do: Macro.var(variable, __MODULE__)
    types = for {_variable, kind} <- arguments, do: Map.fetch!(@argument_types, kind)

    casts =
      for {variable, kind} <- arguments do
        quote(do: cast(unquote(kind), unquote(Macro.var(variable, __MODULE__))))
      end

    @doc "See `#{inspect(module)}.#{function}/#{length(arguments)}`."
    @spec unquote(name)(unquote_splicing(types)) :: ExCubecl.outcome(t())
    def unquote(name)(unquote_splicing(variables)) do
      wrap(fn -> unquote(module).unquote(function)(unquote_splicing(casts)) end)
    end
  end

  defp wrap(compute), do: of(fn -> {:ok, Bridge.from_tensor!(compute.())} end)

  defp creation(type), do: [type: Type.parse!(type), backend: Backend]

  defp cast(:tensor, number) when is_number(number), do: number
  defp cast(:tensor, reference), do: Bridge.to_tensor!(reference)
  defp cast(:tensors, list) when is_list(list), do: Enum.map(list, &cast(:tensor, &1))
  defp cast(:shape, list) when is_list(list), do: List.to_tuple(list)
  defp cast(:type, type), do: Type.parse!(type)
  defp cast(:opts, map) when is_map(map), do: Map.to_list(map)
  defp cast(:list, axes), do: List.wrap(axes)
  defp cast(:axes_option, nil), do: []
  defp cast(:axes_option, axes), do: [axes: List.wrap(axes)]
  defp cast(:strides_option, strides), do: [strides: strides]
  defp cast(:axis_option, axis), do: [axis: axis]
  defp cast(:padding, config) when is_list(config), do: Enum.map(config, &cast(:shape, &1))
  defp cast(_kind, as_nx_takes_it), do: as_nx_takes_it
end
