defmodule ExCubecl.Test.OpTable do
  @moduledoc """
  One row per op: its name, the types that it takes, its operands and a function that calls it.

  An operand is a domain of values, or a shape and a domain; see `ExCubecl.Test.OpCases`. A row may end
  in options:

    * `:reference` - gives one element from the operands' elements and their type, for an op that
      `Nx.BinaryBackend` gets wrong, or that depends on the width of its type
    * `:like` - a function to give the reference instead, for an op that it gets wrong on complex numbers
    * `:slow` - the reference takes too long for the largest size
  """

  import Bitwise

  @type row :: {atom(), [Nx.Type.t()], list(), function(), keyword()}

  @integers for kind <- [:s, :u], bits <- [32, 2, 4, 8, 16, 64], do: {kind, bits}
  @floats [f: 32, f: 64, f: 16, bf: 16, f: 8, f8_e4m3fn: 8]
  @complex [c: 64, c: 128]
  @reals @floats ++ @integers
  @inexact @floats ++ @complex
  @all @reals ++ @complex
  @wide [f: 32, f: 64, c: 64, c: 128]

  @spec rows() :: [row()]
  def rows do
    listed = unary() ++ binary() ++ movement() ++ indexing() ++ reductions() ++ algebra()

    # A mathematical function of Nx's needs a row only if it takes other types or fewer values.
    unlisted = Keyword.keys(Nx.Shared.unary_math_funs()) -- Enum.map(listed, &elem(&1, 0))

    for row <- listed ++ each(unlisted, @floats, [:any]) do
      if tuple_size(row) == 4, do: Tuple.insert_at(row, 4, []), else: row
    end
  end

  defp each(names, types, operands, extra \\ []) do
    for name <- names do
      call = &apply(Nx, name, &1 ++ extra)

      case operands do
        [_] -> {name, types, operands, &call.([&1])}
        [_, _] -> {name, types, operands, &call.([&1, &2])}
      end
    end
  end

  defp unary do
    each(~w(abs negate conjugate real imag is_nan is_infinity logical_not)a, @all, [:any]) ++
      each(~w(sign ceil floor round)a, @reals, [:any]) ++
      each(~w(exp expm1 sigmoid sin cos atan sinh cosh tanh asinh)a, @inexact ++ [s: 2], [:any]) ++
      each(~w(log log1p sqrt rsqrt cbrt phase)a, @inexact ++ [u: 8], [:positive]) ++
      each(~w(tan asin atanh)a, @inexact, [:unit]) ++
      each([:acosh], @inexact, [:above_one]) ++
      each([:bitwise_not], @integers, [:any]) ++
      [
        {:acos, @inexact, [:unit], &Nx.acos/1,
         like: &Nx.subtract(Nx.f64(:math.pi() / 2), Nx.asin(&1))},
        {:erf_inv, @floats, [:unit], &Nx.erf_inv/1, reference: &erf_inv/2},
        {:population_count, @integers, [:any], &Nx.population_count/1,
         reference: &Enum.sum(binary_digits(&1, &2))},
        {:count_leading_zeros, @integers, [:any], &Nx.count_leading_zeros/1,
         reference: &length(Enum.take_while(binary_digits(&1, &2), fn digit -> digit == 0 end))},
        {:bitcast, @integers, [:any], &Nx.bitcast(&1, {:s, elem(&1.type, 1)}),
         reference: fn [x], _type -> x end}
      ] ++
      for type <- [:f32, :f64, :bf16, :s64, :u8, :c64],
          do: {:"as_type #{type}", @all, [:small], &Nx.as_type(&1, type)}
  end

  defp binary do
    each(~w(add subtract multiply)a, @all, [:any, :any]) ++
      each(~w(equal not_equal logical_and logical_or logical_xor)a, @all, [:small, :small]) ++
      each(~w(min max less less_equal greater greater_equal)a, @reals, [:any, :any]) ++
      each(~w(bitwise_and bitwise_or bitwise_xor)a, @integers, [:any, :any]) ++
      each(~w(left_shift right_shift)a, @integers, [:any, :small]) ++
      each([:divide], @all, [:any, :positive]) ++
      each([:remainder], @reals, [:any, :positive]) ++
      each([:quotient], @integers, [:any, :positive]) ++
      each([:atan2], @floats, [:any, :positive]) ++
      each([:pow], @all, [:positive, :small]) ++
      [
        {:"add a row", @all, [:any, {:row, :any}], &Nx.add/2},
        {:"multiply by a column", @all, [:any, {:column, :any}], &Nx.multiply/2},
        {:square, @all, [:any], &Nx.pow(&1, 2)},
        {:select, @all, [:small, :any, {:row, :any}], &Nx.select/3,
         like: &Nx.select(Nx.not_equal(&1, 0), &2, &3)},
        {:clip, @reals, [:any, {:scalar, :small}, {:scalar, :above_one}], &Nx.clip/3}
      ]
  end

  defp movement do
    each(~w(transpose reverse flatten)a, @all, [:any]) ++
      [
        {:iota, @wide ++ [s: 32, u: 64, u: 8], [:any], &Nx.iota(&1.shape, type: &1.type)},
        {:"iota on an axis", @all, [:any], &Nx.iota({2, 3}, axis: 0, type: &1.type)},
        {:eye, @all, [:any], &Nx.eye(&1.shape, type: &1.type)},
        {:broadcast, @all, [{:row, :any}], &Nx.broadcast(&1, {3, Nx.size(&1), 2}, axes: [1])},
        {:slice, @all, [:any],
         &Nx.slice(&1, [1, 1], [2, Nx.axis_size(&1, 1) - 1], strides: [1, 2])},
        {:pad, @all, [:any, {:scalar, :any}], &Nx.pad(&1, &2, [{1, 2, 0}, {3, -1, 0}])},
        {:"interior pad", @all, [:any, {:scalar, :any}],
         &Nx.pad(&1, &2, [{-1, 1, 1}, {2, -3, 2}]), slow: true},
        {:concatenate, @all, [:any, {:column, :any}], &Nx.concatenate([&1, &2, &1], axis: 1)},
        {:stack, @all, [:any, :any], &Nx.stack([&1, &2], axis: 1)}
      ]
  end

  defp indexing do
    [
      {:"dynamic slice", @all, [:any, {:scalar, :index}], &Nx.slice(&1, [&2, &2], [2, 3])},
      {:put_slice, @all, [:any, {:scalar, :index}, {:column, :any}],
       &Nx.put_slice(&1, [0, &2], &3), slow: true},
      {:take, @all, [:any, {:row, :index}], &Nx.take(&1, &2, axis: 1), slow: true},
      {:"take rows", @all, [:any, {:column, :index}], &Nx.take/2},
      {:take_along_axis, @all, [:any, :index], &Nx.take_along_axis(&1, &2, axis: 1), slow: true},
      {:gather, @all, [:any, {:pairs, :index}], &Nx.gather/2},
      {:indexed_add, @all, [:small, {:pairs, :index}, {:row, :small}], &Nx.indexed_add/3},
      {:"indexed_add of rows", @wide ++ [s: 32, u: 8, bf: 16], [:any, {:column, :index}, :any],
       &Nx.indexed_add(&1, &2, &3, axes: [0])},
      {:indexed_put, @all, [:any, {:column, :any}], &put_diagonal/2}
    ]
  end

  defp reductions do
    window = [strides: [1, 2], padding: :same]
    dilated = [window_dilations: [1, 2], padding: [{1, 0}, {0, 2}]]

    along_each_axis(~w(sum)a, @all, :any) ++
      along_each_axis(~w(all any)a, @reals, :small) ++
      [
        {:"all of complex", @complex, [:small], &Nx.all(&1, axes: [0]),
         like: &Nx.all(Nx.not_equal(&1, 0), axes: [0])}
      ] ++
      along_each_axis(~w(reduce_min reduce_max argmin argmax)a, @reals, :any) ++
      each([:product], @all, [:near_one], [[axes: [0]]]) ++
      each([:cumulative_sum], @all, [:small], [[axis: 1]]) ++
      each([:cumulative_product], @reals ++ [c: 128], [:near_one], [[reverse: true]]) ++
      each([:cumulative_min, :cumulative_max], @reals, [:any], [[axis: 1, reverse: true]]) ++
      each([:sort], @reals, [:any], [[axis: 1]]) ++
      each([:argsort], @reals, [:small], [[direction: :desc, stable: true]]) ++
      slow(
        each([:window_sum], @all, [:small], [{2, 3}, window]) ++
          each([:window_product], @all, [:near_one], [{2, 2}, dilated]) ++
          each([:window_min, :window_max], @reals, [:any], [{2, 3}, window]) ++
          [
            {:"argmax of the last tie", @reals, [:small],
             &Nx.argmax(&1, axis: 1, tie_break: :high)},
            {:top_k, @reals, [:any], &Nx.top_k(&1, k: 3)},
            {:window_scatter_max, @reals, [:positive, :small],
             &scatter_to(:window_scatter_max, &1, &2)},
            {:window_scatter_min, @reals, [:positive, :small],
             &scatter_to(:window_scatter_min, &1, &2)},
            {:reduce, @wide ++ [s: 32, u: 8], [:any, {:scalar, :any}],
             &Nx.reduce(&1, &2, [axes: [0]], fn x, sum -> Nx.subtract(x, sum) end)},
            {:window_reduce, [f: 32, f: 64, s: 32, u: 8], [:small, {:scalar, :small}],
             &Nx.window_reduce(&1, &2, {2, 2}, dilated, fn x, sum ->
               Nx.subtract(Nx.as_type(x, &1.type), Nx.as_type(sum, &1.type))
             end)}
          ]
      )
  end

  defp algebra do
    slow([
      {:dot, @all, [:any, :any], &Nx.dot(&1, [1], &2, [1])},
      {:"dot with a vector", @all, [:any, {:row, :any}], &Nx.dot/2},
      {:"batched dot", @all, [:any, :any], &Nx.dot(&1, [1], [0], &2, [1], [0])},
      {:conv, @inexact ++ [s: 8], [:any, {{2, 1, 2, 3}, :any}], &conv/2},
      {:fft, @wide ++ [s: 8, bf: 16], [:any], &Nx.fft(&1, length: 12)},
      {:ifft, @wide, [:any], &Nx.ifft(&1, axis: 0)},
      {:fft2, @wide, [:any], &Nx.fft2(&1, lengths: [4, 7])},
      {:rfft, [f: 32, f: 64], [:any], &Nx.rfft(&1, axis: 0, length: 7)},
      {:irfft, @complex, [:any], &Nx.irfft(&1, length: 10)}
    ])
  end

  defp along_each_axis(names, types, domain) do
    for name <- names, axis <- [0, 1, nil] do
      opts = if name in [:argmin, :argmax], do: [axis: axis], else: [axes: axis && [axis]]
      {:"#{name} of #{axis || :all}", types, [domain], &apply(Nx, name, [&1, opts])}
    end
  end

  defp slow(rows), do: Enum.map(rows, &Tuple.insert_at(&1, 4, slow: true))

  defp put_diagonal(target, column) do
    Nx.indexed_put(target, Nx.iota({3, 2}, axis: 0), Nx.flatten(Nx.slice(column, [0, 0], [3, 1])))
  end

  defp scatter_to(op, %{shape: {m, n}} = tensor, source) do
    source = Nx.slice(source, [0, 0], [m - 1, div(n, 2)])
    apply(Nx, op, [tensor, source, Nx.tensor(0, type: source.type), {2, 2}, [strides: [1, 2]]])
  end

  defp conv(%{shape: {m, n}} = image, kernel),
    do: Nx.conv(Nx.reshape(image, {1, 1, m, n}), kernel, padding: :same, strides: [1, 2])

  defp binary_digits([x], {_kind, bits}), do: for(bit <- (bits - 1)..0//-1, do: x >>> bit &&& 1)

  # Newton's method.
  defp erf_inv([y], _type) do
    Enum.reduce(1..8, y, fn _, x ->
      x - (:math.erf(x) - y) * :math.sqrt(:math.pi()) / 2 * :math.exp(x * x)
    end)
  end
end
