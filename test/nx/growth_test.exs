defmodule ExCubecl.GrowthTest do
  # Programs that need little of a large tensor get the right values, and plan little.
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values
  import Nx.Defn

  defn guarded_updates(x, at) do
    {x, _at, _step} =
      while {x, at, step = 0}, step < 12 do
        start = at + step * 3
        row = Nx.broadcast(Nx.as_type(step, Nx.type(x)), {1, 2})
        put = Nx.put_slice(x, [start, start], row)
        added = Nx.indexed_add(put, Nx.stack([start, at]), row[0][0])
        other = Nx.indexed_put(x, Nx.as_type(Nx.stack([at, step]), :u8), row[0][0])
        other = Nx.select(x[at][at] > 0, x, other)
        {Nx.select(rem(step, 3) == 0, added, other), at, step + 1}
      end

    x
  end

  defp on_host(values, opts), do: Nx.tensor(values, [backend: Nx.BinaryBackend] ++ opts)

  test "a loop that chooses among updates of its state applies just the chosen ones" do
    for type <- [:f32, :s16], at <- [0, 5] do
      x = {40, 40} |> noise(at) |> Nx.multiply(9) |> Nx.as_type(type)
      assert_like_nx(&guarded_updates/2, [x, on_host(at, [])], 0.0)
    end

    args = [Nx.template({1000, 1000}, :f32), Nx.template({}, :s32)]
    assert ExCubecl.explain(&guarded_updates/2, args).peak_bytes < 4_001_000
  end

  test "a few sums in a large narrow tensor come out as they do in a wide one" do
    rows = [[7, 1], [0, 0], [7, 1], [-1, 2], [0, 300], [7, 1], [299, 299], [1, 0], [0, 0]]

    for {type, wide} <- [u8: :u32, s8: :s32, bf16: :f32, f16: :f32],
        {rows, axes} <- [
          {rows, [0, 1]},
          {[[3, 4]], [0, 1]},
          {[[300, 4]], [0, 1]},
          {[[2], [9], [2]], [1]}
        ] do
      typed = &(&1 |> noise() |> Nx.abs() |> Nx.multiply(100) |> Nx.as_type(type))
      updates = typed.(if axes == [1], do: {length(rows), 300}, else: {length(rows)})
      args = [typed.({300, 300}), on_host(rows, []), updates]
      narrow = &Nx.indexed_add(&1, &2, &3, axes: axes)
      widened = &Nx.as_type(narrow.(Nx.as_type(&1, wide), &2, Nx.as_type(&3, wide)), type)

      assert Nx.to_binary(ExCubecl.jit_apply(narrow, args)) ==
               Nx.to_binary(ExCubecl.jit_apply(widened, args))
    end
  end

  test "a lookup in a reduction, or in a reordered tensor, finds what Nx finds" do
    x = {12, 30, 9} |> noise() |> Nx.multiply(100) |> Nx.as_type(:s32)

    tables = [
      &Nx.sum(&1, axes: [0, 2]),
      &Nx.reduce_max(&1, axes: [1]),
      &Nx.transpose(Nx.reduce_min(&1, axes: [2])),
      &Nx.flatten(Nx.sum(&1, axes: [0])),
      &Nx.flatten(Nx.transpose(&1, axes: [1, 0, 2])),
      &Nx.flatten(Nx.transpose(&1[[1..11, 2..29, ..]]))
    ]

    for table <- tables, last = elem(Nx.shape(table.(x)), 0) - 1, at <- [0, div(last, 3), last] do
      assert_like_nx(&Nx.take(table.(&1), &2), [x, on_host([at], [])], 0.0)
      assert_like_nx(&table.(&1)[&2], [x, on_host(at, [])], 0.0)
    end
  end

  test "frames that are added back together get each of their terms, in order" do
    for {hop, step} <- [{4, 1}, {16, 1}, {3, 2}, {0, 1}], op <- [:indexed_add, :indexed_put] do
      overlap = fn target, frames ->
        at = Nx.iota({7, 10}, axis: 0) |> Nx.multiply(hop)
        at = Nx.iota({7, 10}, axis: 1) |> Nx.multiply(step) |> Nx.add(at)
        indices = Nx.stack([Nx.broadcast(1, {70}), Nx.flatten(at)], axis: 1)
        apply(Nx, op, [target, indices, frames])
      end

      args = [noise({2, 120}), noise({70}, 1)]

      [runs, elements] =
        for opts <- [[], [optimize: false]], do: ExCubecl.jit_apply(overlap, args, opts)

      assert Nx.to_binary(runs) == Nx.to_binary(elements)
      assert ExCubecl.explain(overlap, args).rules |> Map.new() |> Map.has_key?("scatter-in-runs")
    end
  end

  test "large overlapping windows agree with Nx" do
    cases = [
      {{330}, {100}, []},
      {{140}, {140}, padding: [{139, 0}]},
      {{600}, {180}, strides: [2], padding: :same},
      {{650, 2}, {90, 1}, window_dilations: [2, 1], padding: [{40, -3}, {0, 0}]},
      {{2, 300, 2}, {1, 99, 2}, []},
      {{14, 15}, {7, 6}, padding: :same},
      {{20, 12}, {10, 3}, strides: [2, 3]}
    ]

    for {shape, window, opts} <- cases, op <- [:window_sum, :window_max, :window_min] do
      x = shape |> noise() |> Nx.multiply(100) |> Nx.as_type(:s16)
      assert_like_nx(&apply(Nx, op, [&1, window, opts]), [x], 0.0)
    end

    assert_like_nx(&Nx.window_mean(&1, {100}), [noise({300})])
  end

  test "a long window is touched only by its own terms" do
    terms = fn odd -> on_host([odd | List.duplicate(0.1, 400)], type: :f32) end

    for odd <- [1.0e30, :infinity, :nan], op <- [:window_sum, :window_max] do
      [first | rest] = elements(ExCubecl.jit_apply(&apply(Nx, op, [&1, {100}]), [terms.(odd)]))
      assert_elements([first], [odd], 1.0e-6, op)
      each = if op == :window_sum, do: 10.0, else: 0.1
      assert_elements(rest, List.duplicate(each, 301), 1.0e-6, op)
    end
  end

  test "a window as long as its tensor takes two scans" do
    running = &Nx.window_sum(&1, {200_000}, padding: [{199_999, 0}])
    ones = Nx.broadcast(Nx.tensor(1.0, backend: ExCubecl.Backend), {200_000})
    assert elements(ExCubecl.jit_apply(running, [ones])) == Enum.map(1..200_000, &(&1 / 1))
    assert Enum.count(ExCubecl.explain(running, [ones]).kernels, &("scan" in &1.ops)) == 2
  end

  test "lookups in tables that are never made agree with Nx" do
    tables = [
      fn _x -> Nx.eye(50, type: :f32) end,
      fn _x -> Nx.tri(50, 50) end,
      fn _x -> Nx.iota({50, 50}, type: :u8) end,
      fn x -> x |> Nx.outer(x) |> Nx.add(Nx.iota({50, 50})) |> Nx.reverse(axes: [0]) end
    ]

    for table <- tables, axis <- [0, 1] do
      args = [noise({50}), on_host([49, 3, 0], type: :u8)]
      assert_like_nx(&Nx.take(table.(&1), &2, axis: axis), args)
    end

    rows = &Nx.take(Nx.eye(30_000), &1)
    indices = on_host([3, 4], [])
    assert ExCubecl.explain(rows, [indices]).peak_bytes < 1_000_000
    assert elements(Nx.argmax(ExCubecl.jit_apply(rows, [indices]), axis: 1)) == [3, 4]
  end

  test "a lookup in a lookup, or in a function of a tensor, agrees with Nx" do
    args = [noise({6, 20, 30}), on_host([5, 0, 2], []), on_host([[19, 1], [3, 3]], [])]

    for first <- 0..2,
        second <- 1..2,
        table <- [& &1, &Nx.exp(Nx.transpose(&1, axes: [0, 2, 1]))] do
      lookup = fn x, i, j ->
        j = if first == second, do: Nx.remainder(j[0][0], 3), else: j
        x |> table.() |> Nx.take(i, axis: first) |> Nx.take(j, axis: second)
      end

      assert_like_nx(lookup, args)
    end
  end

  test "a slice of a padded or joined tensor agrees with Nx on either side of each seam" do
    tables = [
      &Nx.pad(&1, 7.0, [{1, 2, 0}, {2, 1, 0}]),
      &Nx.concatenate([&1, Nx.negate(&1)], axis: 1),
      &Nx.concatenate([&1[0..0], &1])
    ]

    x = noise({90, 90})

    for table <- tables do
      slices = fn x, at ->
        whole = table.(x)
        Nx.stack(for row <- 0..4, do: Nx.slice(whole, [at[row][0], at[row][1]], [2, 3]))
      end

      assert_like_nx(slices, [x, on_host([[0, 0], [90, 89], [-4, 88], [40, 1], [200, 200]], [])])

      assert "select" in Enum.flat_map(
               ExCubecl.explain(slices, [x, Nx.iota({5, 2})]).kernels,
               & &1.ops
             )
    end
  end

  test "an update between a transpose and its inverse agrees with Nx" do
    updates = [
      &Nx.put_slice(&1, [&2[0], 1, &2[1]], Nx.iota({2, 2, 1}, type: :f32)),
      &Nx.indexed_add(&1, Nx.new_axis(&2, 0), Nx.iota({1, 4}, type: :f32), axes: [0, 2])
    ]

    for update <- updates do
      turned = fn x, at ->
        x |> Nx.transpose(axes: [2, 0, 1]) |> update.(at) |> Nx.transpose(axes: [1, 2, 0])
      end

      assert_like_nx(turned, [noise({4, 5, 6}), on_host([5, 2], [])], 0.0)
    end
  end

  test "the rank of a tall matrix needs no full factor" do
    x = Nx.sin(Nx.pow(Nx.iota({30_000, 8}, type: :f32, backend: ExCubecl.Backend), 1.5))
    assert ExCubecl.explain(&Nx.LinAlg.matrix_rank/1, [x]).peak_bytes < 2_000_000
    assert Nx.to_number(ExCubecl.jit_apply(&Nx.LinAlg.matrix_rank/1, [x])) == 8
  end

  test "parts of a full decomposition are those of the whole" do
    qr = &Nx.LinAlg.qr(&1, mode: :complete)
    columns = &Nx.slice_along_axis(&1, 1, 2, axis: -1)
    rows = &Nx.slice_along_axis(&1, 1, 2, axis: -2)

    for {shape, decompose, part} <- [
          {{2, 7, 3}, qr, fn {_q, r} -> r end},
          {{2, 7, 3}, qr, fn {q, r} -> {columns.(q), r} end},
          {{2, 7, 3}, &Nx.LinAlg.svd/1, fn {u, s, vt} -> {columns.(u), s, vt} end},
          {{2, 3, 7}, &Nx.LinAlg.svd/1, fn {u, _s, vt} -> {u, rows.(vt)} end},
          {{2, 3, 7}, &Nx.LinAlg.svd/1, fn {_u, _s, vt} -> columns.(vt) end}
        ] do
      whole = ExCubecl.jit_apply(decompose, [noise(shape)])
      assert_close(ExCubecl.jit_apply(&part.(decompose.(&1)), [noise(shape)]), part.(whole))
    end
  end
end
