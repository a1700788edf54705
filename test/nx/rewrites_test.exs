defmodule ExCubecl.RewritesTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values
  import Nx.Defn

  defn scramble(x, first, bound) do
    {x, step, _bound} =
      while {x, step = first, bound}, step < bound do
        {x * 31 + step, step + 1, bound}
      end

    {x, step}
  end

  defn fibonacci(pair, trips) do
    {a, b, _step, _trips} =
      while {a = pair, b = pair + 1, step = 0, trips}, step < trips do
        {b, a + b, step + 1, trips}
      end

    {a, b}
  end

  defn taken_gradient(x, ids), do: grad(x, &Nx.sum(Nx.sin(Nx.take(&1, ids, axis: 2))))

  defp assert_as_nx(fun, args) do
    lists = fn results -> results |> Tuple.to_list() |> Enum.map(&Nx.to_flat_list/1) end
    expected = Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator)
    assert lists.(ExCubecl.jit_apply(fun, args)) == lists.(expected)
  end

  test "a counted loop makes exactly its trips, on either side of a whole batch" do
    x = Nx.tensor([1, -2, 3], backend: Nx.BinaryBackend)

    for first <- [-3, 0, 200], trips <- [-1, 0, 1, 63, 64, 65, 130] do
      assert_as_nx(&scramble/3, [x, first, first + trips])
      assert_as_nx(&fibonacci/2, [x, trips])
    end
  end

  test "integer division by a power of two rounds toward zero" do
    for {kind, bits} = type <- [s: 8, u: 8, s: 16, s: 32, u: 32, s: 64, u: 64] do
      least = if kind == :s, do: -(2 ** (bits - 1)), else: 0
      values = [least, least + 1, least + 2 ** bits - 1 | Enum.to_list(max(least, -9)..9)]
      x = Nx.tensor(values, type: type, backend: Nx.BinaryBackend)

      for divisor <- [2, 8, 2 ** (bits - 2)] do
        both = fn x ->
          divisor = Nx.tensor(divisor, type: type)
          {Nx.quotient(x, divisor), Nx.remainder(x, divisor)}
        end

        {quotients, remainders} = ExCubecl.jit_apply(both, [x])
        assert Nx.to_flat_list(quotients) == Enum.map(values, &div(&1, divisor))
        assert Nx.to_flat_list(remainders) == Enum.map(values, &rem(&1, divisor))
      end
    end
  end

  test "an integer dot is exact on both sides of what f32 holds, and wraps" do
    wide_dot = &Nx.dot(Nx.as_type(&1, :s32), Nx.as_type(&2, :s32))

    for {value, type, depth} <- [
          {-128, :s8, 1024},
          {-127, :s8, 1041},
          {255, :u8, 259},
          {70_001, :s32, 9}
        ] do
      args =
        for shape <- [{4, depth}, {depth, 5}],
            do: Nx.broadcast(Nx.tensor(value, type: type), shape)

      <<sum::signed-32>> = <<value * value * depth::32>>
      assert Enum.uniq(Nx.to_flat_list(ExCubecl.jit_apply(wide_dot, args))) == [sum]
    end
  end

  test "quotients and remainders are exact on both sides of what a float holds" do
    for {type, bits} <- [s32: 23, u32: 23, s64: 52],
        largest <- [2 ** bits - 1, 2 ** bits + 150, 2 ** (bits + 1) + 1, -(2 ** 20)],
        divisor <- [1, 3, 86_400, 2 ** div(bits, 2) + 1, 2 ** bits - 1, -7],
        type != :u32 or min(largest, divisor) > 0 do
      values = for step <- 0..299, do: largest - step

      divide = fn x ->
        divisor = Nx.tensor(divisor, type: type)
        {Nx.quotient(x, divisor), Nx.remainder(x, divisor)}
      end

      {quotients, remainders} = ExCubecl.jit_apply(divide, [Nx.tensor(values, type: type)])
      assert Nx.to_list(quotients) == Enum.map(values, &div(&1, divisor))
      assert Nx.to_list(remainders) == Enum.map(values, &rem(&1, divisor))
    end
  end

  test "gathered rows of any width reduce along any axes" do
    for width <- [3, 4, 17, 130], type <- [:f32, :f64], axes <- [[0], [1], [0, 1], [1, 2]] do
      ids = Nx.iota({9, 21}, backend: Nx.BinaryBackend) |> Nx.multiply(7) |> Nx.remainder(11)
      assert_like_nx(&Nx.sum(Nx.take(&1, &2), axes: axes), [noise({11, width}, 1, type), ids])
    end
  end

  test "the gradient of a take along the last axis adds up repeated indices" do
    ids = Nx.tensor([2, 0, 2, 4], backend: Nx.BinaryBackend)

    for shape <- [{3, 50, 5}, {1, 2, 5}],
        do: assert_like_nx(&taken_gradient/2, [noise(shape), ids])
  end

  test "batches of tiny products take a transposed right operand" do
    for size <- [2, 3, 7, 12], type <- [:f32, :f64] do
      operands = for seed <- 1..2, do: noise({37, size, size}, seed, type)
      assert_like_nx(&Nx.dot(&1, [2], [0], &2, [2], [0]), operands)
    end
  end

  test "a transposed convolution with a large stride stores no zeros between its inputs" do
    upsample = &Nx.conv(&1, &2, input_dilation: [9, 9], padding: [{8, 8}, {8, 8}])
    assert_like_nx(upsample, [noise({1, 2, 2, 2}), noise({1, 2, 9, 9})])

    [x, kernel] = [Nx.template({1, 64, 7, 7}, :f32), Nx.template({1, 64, 9, 9}, :f32)]
    assert ExCubecl.explain(upsample, [x, kernel]).peak_bytes < 4 * Nx.byte_size(x)
  end

  test "a power of 2 is the product, whatever the powers beside it" do
    for type <- [:f32, :f64], other <- [2, 3] do
      x = Nx.backend_copy(noise({300}, 1, type), ExCubecl.Backend)
      powers = Nx.tensor(for(at <- 0..299, do: if(rem(at, 2) == 0, do: 2, else: other)))
      even = &Nx.to_list(&1[0..-1//2])
      assert even.(Nx.pow(x, powers)) == even.(Nx.multiply(x, x))
    end
  end

  test "a constant power gives what pow does, at the edges of the type too" do
    edges = [0.0, -0.0, :infinity, :neg_infinity, :nan, 1.0e-30, -3.0e19, 1.0, -1.0]

    for type <- [:f32, :f64], power <- [0.5, -0.5 | Enum.to_list(-5..13)] do
      raise_to = &Nx.pow(&1, Nx.tensor(power, type: type))
      x = Nx.tensor(edges, type: type, backend: ExCubecl.Backend)

      [product, general] =
        for optimize <- [true, false], do: ExCubecl.jit_apply(raise_to, [x], optimize: optimize)

      for at <- 0..8, do: assert_close(product[at], general[at], 1.0e-6, {type, power, at})
      assert Nx.to_binary(product[0..3]) == Nx.to_binary(general[0..3])
      assert_like_nx(raise_to, [Nx.abs(noise({50}, 1, type))], 1.0e-6)
    end

    for power <- [5, 7, 31, 64],
        do:
          assert_like_nx(&Nx.pow(&1, power), [
            Nx.tensor([-3, 0, 1, 2, 77], backend: Nx.BinaryBackend)
          ])
  end

  test "indices made of iotas read the same elements as any others" do
    for {hop, first} <- [{4, 0}, {-4, 16}, {3, 2}] do
      indices = fn ->
        Nx.iota({5, 8}, axis: 0) |> Nx.multiply(hop) |> Nx.add(Nx.iota({8})) |> Nx.add(first)
      end

      assert_like_nx(&Nx.take(&1, indices.()), [noise({24}, 1)])
    end
  end

  test "a sum of zero-padded slices has Nx's bits, with the sign of each zero" do
    for seed <- 1..60 do
      pick = &Enum.at(&1, trunc(uniform({seed, &2}) * Enum.count(&1)))
      type = pick.([:f32, :f64, :bf16, :s8], :type)
      elements = for at <- 1..(24 * 3), do: pick.([-0.0, -0.0, 0.0, 1.0, -1.0], at)
      x = elements |> Nx.tensor(backend: Nx.BinaryBackend) |> Nx.reshape({24, 3})

      padded = fn x, term ->
        {first, rows} = {pick.(0..5, {:first, term}), pick.([1, 2, 3, 18], {:rows, term})}
        slice = Nx.slice_along_axis(x, term, rows)
        Nx.pad(slice, Nx.tensor(0, type: type), [{first, 24 - first - rows, 0}, {0, 0, 0}])
      end

      total = fn x ->
        x = Nx.as_type(x, type)
        start = pick.([x, padded.(x, 0)], :start)
        Enum.reduce(1..pick.(1..6, :terms), start, &Nx.add(&2, padded.(x, &1)))
      end

      expected = Nx.Defn.jit_apply(total, [x], compiler: Nx.Defn.Evaluator)
      assert Nx.to_binary(ExCubecl.jit_apply(total, [x])) == Nx.to_binary(expected), "#{seed}"
    end
  end

  test "the gradient of many slices needs memory for the tensor, not for each slice's padding" do
    for rows <- [1, 3] do
      gradient = fn x ->
        Nx.Defn.grad(x, fn x ->
          0..(Nx.axis_size(x, 0) - rows)
          |> Enum.map(&Nx.slice_along_axis(x, &1, rows))
          |> Enum.reduce(&Nx.tanh(Nx.add(&2, &1)))
          |> Nx.sum()
        end)
      end

      assert_like_nx(gradient, [noise({30, 3})])
      x = Nx.template({200, 256}, :f32)
      assert ExCubecl.explain(gradient, [x]).peak_bytes < 4 * rows * Nx.byte_size(x)
    end
  end

  test "the drawing of many updates in place grows with their number" do
    add_rows = fn x ->
      Enum.reduce(0..298, x, fn row, sum ->
        Nx.add(sum, Nx.pad(Nx.sin(sum[row..row]), 0.0, [{row + 1, 298 - row, 0}, {0, 0, 0}]))
      end)
    end

    %{drawing: drawing} = ExCubecl.explain(add_rows, [Nx.template({300, 32}, :f32)])
    assert length(drawing.edges) < 40 * 300
  end

  test "argmax and argmin take the first NaN, even after an infinity" do
    rows =
      Nx.tensor([
        [:infinity, :neg_infinity, :nan, :nan],
        [1, :infinity, :neg_infinity, :infinity]
      ])

    found =
      ExCubecl.jit_apply(&Nx.stack([Nx.argmax(&1, axis: 1), Nx.argmin(&1, axis: 1)]), [rows])

    assert Nx.to_list(found) == [[2, 1], [2, 2]]
  end
end
