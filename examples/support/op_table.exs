defmodule Examples.OpTable do
  @moduledoc "A call of every function of `ExCubecl.NIF`, beside what `Nx.BinaryBackend` makes of it."

  alias ExCubecl.NIF

  @typedoc "A function, its arguments with tensors in place of references, and what it should give."
  @type row :: {atom(), [term()], Nx.Tensor.t() | :ok | {:ok, term()}}

  @spec rows() :: [row()]
  def rows do
    Nx.with_default_backend(Nx.BinaryBackend, fn ->
      x = Nx.tensor([[0.5, -1.25, 2.0], [3.5, 0.25, -0.75]])
      Enum.concat([data(x), one_operand(x), two_operands(x), reductions(x), shapes(x), others(x)])
    end)
  end

  @doc "Makes the call, and raises unless it gives what the row says."
  @spec check!(row()) :: :ok
  def check!({name, arguments, expected}) do
    outcome = apply(NIF, name, Enum.map(arguments, &to_reference/1))
    actual = if is_struct(expected, Nx.Tensor), do: to_tensor(outcome), else: outcome

    if agree?(actual, expected),
      do: :ok,
      else: raise("#{name} gave #{inspect(actual)}, not #{inspect(expected)}")
  end

  defp to_reference(%Nx.Tensor{} = tensor) do
    {:ok, reference} =
      NIF.new_tensor(
        Nx.to_binary(tensor),
        Tuple.to_list(tensor.shape),
        Nx.Type.to_string(tensor.type)
      )

    reference
  end

  defp to_reference([%Nx.Tensor{} | _] = tensors), do: Enum.map(tensors, &to_reference/1)
  defp to_reference(other), do: other

  defp to_tensor(outcome) do
    with {:ok, reference} <- outcome, {:ok, tensor} <- ExCubecl.to_tensor(reference) do
      Nx.backend_copy(tensor, Nx.BinaryBackend)
    end
  end

  defp agree?(%{type: type, shape: shape} = actual, %{type: type, shape: shape} = expected) do
    Enum.all?(Enum.zip_with(Nx.to_flat_list(actual), Nx.to_flat_list(expected), &close?/2))
  end

  defp agree?(actual, expected), do: actual == expected

  defp close?(actual, expected) when is_integer(expected), do: actual == expected

  defp close?(actual, expected),
    do: Complex.abs(Complex.subtract(actual, expected)) <= 1.0e-5 * Complex.abs(expected) + 1.0e-6

  # For functions whose arguments are Nx's own.
  defp like_nx(names, arguments) do
    for name <- names do
      function =
        name
        |> Atom.to_string()
        |> String.replace_suffix("_tensor", "")
        |> String.to_existing_atom()

      {name, arguments, apply(Nx, function, arguments)}
    end
  end

  defp data(x) do
    [
      {:load_nifs, [], :ok},
      {:new_tensor, [<<1, 2, 3, 4>>, [2, 2], "u8"], Nx.u8([[1, 2], [3, 4]])},
      {:read_tensor, [x], {:ok, Nx.to_binary(x)}},
      {:tensor_shape, [x], {:ok, [2, 3]}},
      {:tensor_dtype, [x], {:ok, 0}},
      {:tensor_dtype, [Nx.u8(1)], {:ok, 5}},
      {:deallocate_tensor, [x], :ok},
      {:constant_tensor, [[2], "f32", 7], Nx.f32([7, 7])},
      {:eye_tensor, [[2, 2], "s64"], Nx.s64([[1, 0], [0, 1]])},
      {:iota_tensor, [[2, 2], "s32", 0], Nx.s32([[0, 0], [1, 1]])},
      {:iota_tensor, [[2, 2], "f32", nil], Nx.f32([[0, 1], [2, 3]])},
      {:as_type_tensor, [x, "s32"], Nx.s32([[0, -1, 2], [3, 0, 0]])},
      {:bitcast_tensor, [Nx.f32([1]), "u32"], Nx.u32([0x3F800000])}
    ]
  end

  defp one_operand(x) do
    Enum.concat([
      like_nx(~w(abs_tensor ceil_tensor floor_tensor round_tensor sign_tensor negate)a, [x]),
      like_nx(~w(exp expm1 sigmoid sin cos tan atan sinh cosh tanh asinh erf erfc)a, [x]),
      like_nx(~w(log log1p sqrt rsqrt cbrt acosh)a, [Nx.f32([1.5, 2, 30])]),
      like_nx(~w(asin acos atanh erf_inv)a, [Nx.f32([-0.5, 0.25, 0.75])]),
      like_nx(~w(bitwise_not count_leading_zeros population_count)a, [Nx.s32([0, 5, -9])]),
      like_nx(~w(conjugate real imag)a, [Nx.complex(x, Nx.reverse(x))]),
      like_nx(~w(is_nan is_infinity)a, [Nx.f32([1, :nan, :neg_infinity])]),
      [{:relu, [x], Nx.f32([[0.5, 0, 2], [3.5, 0.25, 0]])}]
    ])
  end

  defp two_operands(x) do
    floats = ~w(add subtract multiply divide remainder pow atan2 max_tensor min_tensor)a
    integers = ~w(quotient bitwise_and bitwise_or bitwise_xor left_shift right_shift)a

    tests =
      ~w(equal not_equal greater greater_equal less less_equal logical_and logical_or logical_xor)a

    like_nx(floats, [x, Nx.f32([2, 3, -1])]) ++
      like_nx(integers, [Nx.s32([7, -20, 33]), Nx.s32([2, 3, 5])]) ++
      like_nx(tests, [Nx.s32([0, 0, 2, 3]), Nx.s32([0, 1, 2, 0])])
  end

  defp reductions(x) do
    windows = ~w(window_sum window_product window_max window_min)a
    add_square = fn element, total -> Nx.add(total, Nx.multiply(element, element)) end

    Enum.concat([
      like_nx(~w(all_tensor any_tensor)a, [Nx.u8([[0, 0], [0, 1], [1, 1]]), [axes: [1]]]),
      like_nx(~w(sum_tensor product_tensor reduce_max reduce_min)a, [x, [axes: [0]]]),
      like_nx(~w(argmax_tensor argmin_tensor sort_tensor argsort_tensor)a, [x, [axis: 1]]),
      like_nx(~w(fft_tensor ifft_tensor)a, [x, [length: 4]]),
      for(name <- windows, do: {name, [x, [2, 2], []], apply(Nx, name, [x, {2, 2}])}),
      like_nx([:reduce], [x, Nx.f32(1), [axes: [1]], add_square]),
      like_nx([:window_reduce], [x, Nx.f32(0), {1, 2}, [padding: :same], add_square]),
      like_nx(~w(window_scatter_max window_scatter_min)a, [
        x,
        Nx.f32([[5, 6]]),
        Nx.f32(0),
        {2, 2},
        [strides: [1, 1]]
      ])
    ])
  end

  defp shapes(x) do
    [row, nine, padding] = [Nx.f32([7, 8]), Nx.f32(9), [{1, 0, 0}, {0, 1, 1}]]

    [
      {:reshape_tensor, [x, [3, 2]], Nx.reshape(x, {3, 2})},
      {:squeeze_tensor, [Nx.reshape(row, {1, 2, 1}), [0]], Nx.f32([[7], [8]])},
      {:transpose_tensor, [x, [1, 0]], Nx.transpose(x)},
      {:reverse_tensor, [x, [1]], Nx.reverse(x, axes: [1])},
      {:broadcast_tensor, [row, [2, 2], [0]], Nx.f32([[7, 7], [8, 8]])},
      {:pad_tensor, [x, nine, padding], Nx.pad(x, nine, padding)},
      {:slice_tensor, [x, [1, 0], [1, 3], [1, 2]], Nx.f32([[3.5, -0.75]])},
      {:put_slice, [row, [1], Nx.f32([9])], Nx.f32([7, 9])},
      {:concatenate_tensors, [[x, x], 1], Nx.concatenate([x, x], axis: 1)},
      {:stack_tensors, [[row, row], 1], Nx.f32([[7, 7], [8, 8]])}
    ]
  end

  defp others(x) do
    {indices, square} = {Nx.s32([[1, 2], [0, 0]]), Nx.f32([[2, 1], [0, 4]])}

    Enum.concat([
      like_nx([:select_tensor], [Nx.u8([[1, 0, 1], [0, 0, 1]]), x, Nx.negate(x)]),
      like_nx([:clip_tensor], [x, Nx.f32(0), Nx.f32(1)]),
      like_nx([:gather], [x, indices, []]),
      like_nx([:indexed_add, :indexed_put], [x, indices, Nx.f32([10, 20]), []]),
      like_nx([:conv], [
        Nx.reshape(x, {1, 1, 2, 3}),
        Nx.reshape(square, {1, 1, 2, 2}),
        [padding: :same]
      ]),
      [
        {:triangular_solve, [square, Nx.f32([4, 8]), [lower: false]], Nx.f32([1, 2])},
        {:dot_tensor, [square, 1, [], x, 0, []], Nx.dot(square, x)},
        {:dot_tensor, [x, [1], 0, x, [1], 0], Nx.dot(x, [1], [0], x, [1], [0])}
      ]
    ])
  end
end
