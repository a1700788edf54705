for device <- ExCubecl.TestDevices.all() do
  defmodule Module.concat(ExCubecl.AttentionTest, if(device == :cpu, do: Cpu, else: Gpu)) do
    # Masked attention is one kernel, stores no matrix of scores or masks, and gives what its ops give one by one.
    use ExUnit.Case, async: true

    import ExCubecl.Test.Values, only: [assert_close: 3, noise: 2, noise: 3]
    import Nx.Defn

    @moduletag :capture_log
    if device != :cpu, do: @moduletag(:gpu)

    @device device
    @keys 300

    setup do
      Nx.default_backend(ExCubecl.Backend)
      :ok
    end

    defn attend(query, key, value, given, opts \\ []) do
      scores = opts[:adjust].(Nx.dot(query, [3], [0, 1], key, [3], [0, 1]) * 0.25, given)
      weights = Nx.exp(scores - Nx.reduce_max(scores, axes: [3], keep_axes: true))

      Nx.dot(weights / Nx.sum(weights, axes: [3], keep_axes: true), [3], [0, 1], value, [2], [
        0,
        1
      ])
    end

    defnp row(scores), do: Nx.iota({Nx.axis_size(scores, 2), 1})
    defnp column(scores), do: Nx.iota({1, Nx.axis_size(scores, 3)})

    defn causal(scores, _given), do: row(scores) >= column(scores)
    defn shifted(scores, given), do: row(scores) + given.offset >= column(scores)
    defn padding(_scores, given), do: given.padding
    defn lengths(scores, given), do: column(scores) < given.lengths
    defn padded_causal(scores, given), do: given.padding and shifted(scores, given)
    defn not_future(scores, given), do: not (column(scores) > row(scores) or not given.padding)

    defn window(scores, given) do
      distance = row(scores) + given.offset - column(scores)
      distance <= 40 and distance >= -3 and given.padding
    end

    defn relative_bias(scores, given) do
      buckets = Nx.min(Nx.abs(column(scores) - row(scores)) |> Nx.quotient(4), 31)
      Nx.take(given.table, buckets) |> Nx.transpose(axes: [2, 0, 1])
    end

    # The second prompt is padded on the left, so its first queries see no key at all.
    defp arguments(queries, type \\ :f32) do
      given = %{
        offset: Nx.tensor(17),
        padding: Nx.iota({1, 1, 1, @keys}) |> Nx.greater_equal(Nx.tensor([[[[0]]], [[[70]]]])),
        lengths: Nx.u32([[[[@keys]]], [[[90]]]]),
        table: noise({32, 2}, 4, type)
      }

      operands =
        for {len, seed} <- Enum.with_index([queries, @keys, @keys]),
            do: Nx.backend_copy(noise({2, 2, len, 16}, seed, type), ExCubecl.Backend)

      operands ++ [given]
    end

    defp where(mask, then, otherwise) do
      shape = Nx.shape(Nx.add(mask, then))
      Nx.select(Nx.broadcast(mask, shape), Nx.broadcast(then, shape), otherwise)
    end

    defp assert_fused(adjust, [query | _] = args, tolerance \\ 2.0e-5) do
      fun = &attend(&1, &2, &3, &4, adjust: adjust)
      kernels = ExCubecl.explain(fun, args, device: @device).kernels
      assert {[attention], others} = Enum.split_with(kernels, &(&1.kind == "attention"))
      assert attention.fallback == nil

      for kernel <- others, output <- kernel.outputs, Nx.axis_size(query, 2) >= 16 do
        assert length_of(output) <= 4 * @keys, "#{inspect(kernel.ops)} stores #{output}"
      end

      assert_close(ExCubecl.jit_apply(fun, args, device: @device), apply(fun, args), tolerance)
    end

    defp length_of(type),
      do: Enum.product(for [size] <- Regex.scan(~r/\b\d+/, type), do: String.to_integer(size))

    @lowest -(2 - 2 ** -23) * 2 ** 127

    for name <- ~w(causal shifted padding lengths padded_causal not_future window)a do
      test "#{name}, selected or added" do
        mask = &unquote(name)(&1, &2)

        for queries <- [1, 50], fill <- [@lowest, :neg_infinity, -1.0e9] do
          args = arguments(queries)
          assert_fused(&where(mask.(&1, &2), &1, Nx.f32(fill)), args)
          assert_fused(&Nx.add(&1, Nx.select(mask.(&1, &2), 0.0, Nx.f32(fill))), args)
        end
      end
    end

    test "masks that are applied one after another keep their own fills" do
      for queries <- [3, 50] do
        selected = &where(&2.padding, where(causal(&1, &2), &1, Nx.f32(:neg_infinity)), -1.0e9)
        assert_fused(selected, arguments(queries))

        bias = &Nx.select(&1, 0.0, @lowest)
        summed = &Nx.add(&1, Nx.add(bias.(causal(&1, &2)), bias.(&2.padding)))
        assert_fused(summed, arguments(queries))
      end
    end

    test "masks that are written as arithmetic" do
      penalty = &Nx.multiply(Nx.subtract(1.0, &1), 1.0e9)
      both = &Nx.add(penalty.(Nx.tri(Nx.axis_size(&1, 2), @keys)), penalty.(lengths(&1, &2)))
      assert_fused(&Nx.subtract(&1, penalty.(causal(&1, &2))), arguments(50))
      assert_fused(&Nx.subtract(&1, both.(&1, &2)), arguments(50))
    end

    test "a bias by relative position, under a mask" do
      for queries <- [1, 50] do
        masked = &where(padded_causal(&1, &2), relative_bias(&1, &2), @lowest)
        assert_fused(&Nx.add(&1, masked.(&1, &2)), arguments(queries))
        biased = &Nx.add(&1, relative_bias(&1, &2))
        assert_fused(&where(window(&1, &2), biased.(&1, &2), @lowest), arguments(queries))
      end
    end

    test "a masked key counts if its product outweighs the fill" do
      [query, key, value, given] = arguments(20)
      loud = Nx.put_slice(key, [0, 0, @keys - 1, 0], Nx.broadcast(50_000.0, {2, 2, 1, 16}))
      args = [Nx.add(Nx.abs(query), 1), loud, value, given]
      adjust = &Nx.add(&1, Nx.select(causal(&1, &2), 0.0, -10_000.0))

      assert_fused(adjust, args)
      result = ExCubecl.jit_apply(&attend(&1, &2, &3, &4, adjust: adjust), args, device: @device)
      assert_close(result[[.., .., 0]], value[[.., .., -1]], 1.0e-6)
    end

    test "an offset that overflows wraps as it does eagerly" do
      [query, key, value, given] = arguments(20)

      for offset <- [Nx.s32(2 ** 31 - 10), Nx.s32(-5), Nx.s64(2 ** 40), Nx.u8(250)],
          mask <- [&shifted/2, &window/2] do
        args = [query, key, value, %{given | offset: offset}]
        assert_fused(&where(mask.(&1, &2), &1, @lowest), args)
      end
    end

    test "narrow floats" do
      for type <- [:bf16, :f16], queries <- [1, 50] do
        bias = &Nx.select(&1, Nx.tensor(0, type: type), Nx.Constants.min_finite(type))
        assert_fused(&Nx.add(&1, bias.(padded_causal(&1, &2))), arguments(queries, type), 0.02)
      end
    end

    # Six heads of queries share two of keys, which are repeated before they are cached.
    defn decode(query, keys, table) do
      repeat = &(&1 |> Nx.new_axis(2) |> Nx.tile([1, 1, 3, 1]) |> Nx.reshape({1, :auto, 6, 16}))
      cache = Nx.put_slice(Nx.broadcast(0.0, {1, 40, 6, 16}), [0, 0, 0, 0], repeat.(keys[0..3]))

      {query, cache, _} =
        while {query, cache, {offset = 4, keys, table}}, offset < 30 do
          cache =
            Nx.put_slice(cache, [0, offset, 0, 0], repeat.(Nx.slice_along_axis(keys, offset, 1)))

          by_head = Nx.transpose(cache, axes: [0, 2, 1, 3])
          given = %{offset: offset, table: table}

          {attend(query, by_head, by_head, given, adjust: &step_mask/2) + query, cache,
           {offset + 1, keys, table}}
        end

      {query, cache}
    end

    defnp step_mask(scores, given) do
      bias =
        Nx.slice_along_axis(
          relative_bias(Nx.broadcast(0, {1, 1, 40, 40}), given),
          given.offset,
          1,
          axis: 1
        )

      scores + Nx.select(Nx.broadcast(shifted(scores, given), bias), bias, @lowest)
    end

    test "a decoder caches each head once, and makes its table of biases before the loop" do
      args = [noise({1, 6, 1, 16}, 1), noise({40, 2, 16}, 2), noise({32, 6}, 3)]
      {query, cache} = ExCubecl.jit_apply(&decode/3, args, device: @device)
      {expected_query, expected_cache} = apply(&decode/3, args)
      assert Nx.to_binary(cache) == Nx.to_binary(expected_cache)
      assert_close(query, expected_query, 1.0e-4)

      kernels = ExCubecl.profile(&decode/3, args, device: @device).kernels

      in_loop =
        for kernel <- kernels,
            kernel.calls > 1 or kernel.loop_step != nil,
            output <- kernel.outputs,
            do: length_of(output)

      assert in_loop |> Enum.sort(:desc) |> Enum.take(2) == [40 * 2 * 16, 6 * 40]
    end

    defn rotate(x, cos, sin),
      do: x * cos + Nx.concatenate([-x[[.., 32..63]], x[[.., 0..31]]], axis: 1) * sin

    test "a token's rotary embedding reads the query once" do
      args = [noise({9, 64}, 1), noise({64}, 2), noise({64}, 3)]
      kernels = ExCubecl.explain(&rotate/3, args, device: @device).kernels

      assert [_] =
               Enum.filter(kernels, &(576 in Enum.map(&1.inputs, fn type -> length_of(type) end)))

      compiled = ExCubecl.jit_apply(&rotate/3, args, device: @device)
      assert_close(compiled, apply(&rotate/3, args), if(@device == :cpu, do: 0, else: 1.0e-6))
    end
  end
end
