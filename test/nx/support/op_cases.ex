defmodule ExCubecl.Test.OpCases do
  @moduledoc """
  Turns each row of `ExCubecl.Test.OpTable` into a test on one device:

      use ExCubecl.Test.OpCases, device: :cpu

  A row runs in every one of its types, and in its first also in every layout and size. Each case runs
  eagerly, fused and unfused. The reference is `Nx.BinaryBackend`, on the same elements in 64 bits.

  `:f32_tolerance` replaces the bound for f32 and c64, `:types` limits the types, and `:suffix` ends the
  name of each test.
  """

  import ExCubecl.Test.Values

  alias ExCubecl.Test.OpTable
  alias Nx.Defn.Composite

  # Less than a vector; several with a tail; rows longer than a tile; enough to share among threads.
  @tiny {3, 5}
  @odd {9, 37}
  @long {3, 1031}
  @large {257, 515}

  # Half a unit in the last place for a narrow type, and a few for the others.
  @tolerances %{
    {:f, 8} => 0.125,
    {:f8_e4m3fn, 8} => 0.0625,
    {:bf, 16} => 4.0e-3,
    {:f, 16} => 5.0e-4,
    {:f, 64} => 1.0e-14,
    {:c, 128} => 1.0e-14
  }

  defmacro __using__(opts) do
    quote bind_quoted: [opts: opts, cases: __MODULE__] do
      for {name, types, _operands, _fun, _opts} <- OpTable.rows(),
          Enum.any?(types, &(&1 in Keyword.get(opts, :types, types))) do
        test "#{name}#{opts[:suffix]}", do: unquote(cases).check(unquote(name), unquote(opts))
      end
    end
  end

  @spec check(atom(), keyword()) :: :ok
  def check(name, opts) do
    {_name, [first | _] = types, _operands, _fun, row_opts} =
      row = List.keyfind!(OpTable.rows(), name, 0)

    sizes = if row_opts[:slow], do: [@tiny, @long], else: [@tiny, @long, @large]
    types = Enum.filter(types, &(&1 in Keyword.get(opts, :types, types)))

    for type <- types, do: check(row, type, :dense, @odd, opts)
    for size <- sizes, first in types, do: check(row, first, :dense, size, opts)

    for layout <- ~w(transposed strided reversed broadcast)a,
        first in types,
        do: check(row, first, layout, @odd, opts)

    :ok
  end

  defp check({name, _types, operands, fun, row_opts}, type, layout, size, opts) do
    args = Enum.with_index(operands, &operand(&1, type, layout, size, &2))
    viewed = fn args -> Enum.map(Tuple.to_list(args), &view(&1, layout, size)) end
    expected = reference(fun, viewed.(List.to_tuple(Enum.map(args, &widen/1))), type, row_opts)

    each_way(&apply(fun, viewed.(&1)), [List.to_tuple(args)], opts[:device])
    |> Enum.flat_map(fn {mode, results} ->
      Enum.zip_with(Composite.flatten_list([results]), expected, &{mode, &1, &2})
    end)
    |> Enum.uniq_by(fn {_mode, actual, _expected} -> {actual.type, Nx.to_binary(actual)} end)
    |> Enum.each(fn {mode, actual, expected} ->
      tolerance = Map.get(@tolerances, actual.type, Keyword.get(opts, :f32_tolerance, 2.0e-6))
      context = {name, type, layout, size, mode}

      assert_elements(
        elements(actual),
        Enum.map(expected, &fit(&1, actual.type)),
        tolerance,
        context
      )
    end)
  end

  defp reference(fun, args, type, row_opts) do
    if scalar = row_opts[:reference] do
      [Enum.zip_with(Enum.map(args, &elements/1), &scalar.(&1, type))]
    else
      Enum.map(Composite.flatten_list([apply(row_opts[:like] || fun, args)]), &elements/1)
    end
  end

  defp widen(%{type: {:u, 64}} = tensor), do: tensor

  defp widen(%{type: {kind, _bits}} = tensor) when kind in [:s, :u],
    do: Nx.reshape(Nx.tensor(elements(tensor), type: :s64), tensor.shape)

  defp widen(%{type: {:c, _bits}} = tensor), do: Nx.as_type(tensor, :c128)
  defp widen(tensor), do: Nx.as_type(tensor, :f64)

  defp fit(integer, {:u, bits}), do: Integer.mod(integer, 2 ** bits)
  defp fit(integer, {:s, bits}), do: fit(integer + 2 ** (bits - 1), {:u, bits}) - 2 ** (bits - 1)
  defp fit(float, {:f8_e4m3fn, 8}), do: float |> min(448) |> max(-448)
  defp fit(number, _type), do: number

  # A matrix of the case's size is stored so that the layout's view of it has that size.
  defp operand({shape, domain}, type, _layout, {m, n}, seed) do
    shape = Map.get(%{row: {n}, column: {m, 1}, pairs: {n, 2}, scalar: {}}, shape, shape)
    tensor(shape, domain, type, min(m, n), seed)
  end

  defp operand(domain, type, layout, {m, n}, seed) do
    shapes = %{
      transposed: {n, m, 1},
      strided: {m + 1, 2 * n, 1},
      reversed: {m, n, 1},
      broadcast: {1, n, 1}
    }

    tensor(Map.get(shapes, layout, {m, n}), domain, type, min(m, n), seed)
  end

  defp view(%{shape: {_, _, 1}} = stored, layout, {m, n}) do
    stored = Nx.squeeze(stored, axes: [2])

    case layout do
      :transposed -> Nx.transpose(stored)
      :strided -> Nx.slice(stored, [1, 1], [m, 2 * n - 1], strides: [1, 2])
      :reversed -> Nx.reverse(stored)
      :broadcast -> Nx.broadcast(stored, {m, n})
    end
  end

  defp view(tensor, _layout, _size), do: tensor

  # Kept for the whole run, because most rows share their operands.
  defp tensor(shape, domain, type, index_limit, seed) do
    key = {__MODULE__, shape, domain, type, index_limit, seed}

    with nil <- :persistent_term.get(key, nil) do
      type = if domain == :index, do: {:s, 32}, else: type
      draws = for index <- 1..Nx.size(shape), do: uniform({seed, index})
      elements = for draw <- draws, do: element(domain, type, draw, index_limit)
      tensor = Nx.reshape(Nx.tensor(elements, type: type, backend: Nx.BinaryBackend), shape)
      tap(tensor, &:persistent_term.put(key, &1))
    end
  end

  defp element(:index, _type, draw, limit), do: floor(draw * limit)

  defp element(domain, {:c, _bits}, draw, limit) do
    im = if domain == :near_one, do: :unit, else: domain

    Complex.new(
      element(domain, {:f, 64}, draw, limit),
      element(im, {:f, 64}, uniform(draw), limit) / 4
    )
  end

  defp element(domain, {kind, bits}, draw, _limit) when kind in [:s, :u] do
    least = if kind == :s, do: -(2 ** (bits - 1)), else: 0
    greatest = least + 2 ** bits - 1
    ranges = %{any: least..greatest, small: 0..3, positive: 1..9, above_one: 2..9, near_one: 1..2}
    %{first: first, last: last} = ranges[domain]
    min(first + floor(draw * (last - first + 1)), greatest)
  end

  defp element(:small, _float, draw, _limit), do: floor(draw * 4) * 1.0

  defp element(domain, _float, draw, _limit) do
    ranges = [any: {-3, 3}, unit: {-0.9, 0.9}, positive: {0.25, 4}, above_one: {1.25, 5}]
    {low, high} = Keyword.get(ranges, domain, {0.9, 1.1})
    low + draw * (high - low)
  end
end
