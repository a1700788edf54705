for device <- ExCubecl.TestDevices.all() do
  defmodule Module.concat(ExCubecl.RoundingTest, if(device == :cpu, do: Cpu, else: Gpu)) do
    # Compiling does not change a function's arithmetic.
    use ExUnit.Case, async: true

    @moduletag :capture_log
    if device != :cpu, do: @moduletag(:gpu)

    @device device
    @backend {ExCubecl.Backend, device: device}

    setup do
      Nx.default_backend(@backend)
      :ok
    end

    defp random(seed, shape, type) do
      state = :rand.seed_s(:exsss, seed)

      {numbers, _state} =
        Enum.map_reduce(1..Nx.size(shape), state, fn _, state -> :rand.normal_s(state) end)

      numbers |> Nx.tensor(type: type) |> Nx.reshape(shape)
    end

    # The elements, which must be the same compiled and eager.
    defp both_ways(fun, args) do
      compiled = ExCubecl.jit_apply(fun, args, device: @device)
      assert Nx.to_binary(compiled) == Nx.to_binary(apply(fun, args))
      Nx.to_flat_list(compiled)
    end

    defp root_above_least(y), do: Nx.sqrt(Nx.subtract(y, Nx.reduce_min(y, axes: [0])))

    test "a value that is computed twice is the same twice" do
      for len <- [181, 182] do
        args = [random(1, {len}, :f32), random(2, {len}, :f32)]
        refute :nan in both_ways(&root_above_least(Nx.outer(&1, &2)), args)
      end

      for type <- [:bf16, :f16] do
        centred = &root_above_least(Nx.subtract(&1, Nx.mean(&1, axes: [0])))
        result = ExCubecl.jit_apply(centred, [random(3, {64, 10}, type)], device: @device)
        refute :nan in Nx.to_flat_list(result)
      end
    end

    test "a product is rounded before it is added" do
      [a, b] = for seed <- 1..2, do: random(seed, {100}, :f32)
      fun = &Nx.sqrt(Nx.subtract(Nx.multiply(&1, &2), Nx.multiply(&3, &4)))
      assert both_ways(fun, [a, b, a, b]) == List.duplicate(0.0, 100)
    end

    test "an exact quotient comes out exact" do
      assert both_ways(&Nx.floor(Nx.divide(&1, 41)), [Nx.tensor([41, 82])]) == [1.0, 2.0]

      for type <- [:f32, :f16, :bf16], count <- [41, 257, 2051] do
        ones = Nx.broadcast(Nx.tensor(1, type: type), {count, 2})
        assert both_ways(&Nx.mean(&1, axes: [0]), [ones]) == [1.0, 1.0]
      end
    end

    test "an f16 mean neither overflows nor divides by infinity" do
      for value <- [0.25, 200.0] do
        image = Nx.broadcast(Nx.tensor(value, type: :f16), {3, 224, 224})
        assert both_ways(&Nx.mean/1, [image]) == [value]
        assert both_ways(&Nx.window_mean(&1, {3, 224, 224}), [image]) == [value]
      end

      signs = Nx.tile(Nx.tensor([-2, 2], type: :f16), [40_000])
      assert both_ways(&Nx.variance/1, [signs]) == [4.0]
      assert both_ways(&Nx.sum(Nx.abs(&1)), [signs]) == [:infinity]
    end

    test "an integer that a narrow float cannot hold keeps its value" do
      x = Nx.tensor([0.5, 2048], type: :f16)
      assert both_ways(&Nx.multiply(&1, 80_000), [x]) == [40_000.0, :infinity]
      assert both_ways(&Nx.divide(&1, 131_072), [x]) == [:math.pow(2, -18), 0.015625]
      assert both_ways(&Nx.less(&1, 2049), [x]) == [1, 1]
    end

    test "a number becomes a constant as Nx converts it, and a cast rounds to nearest" do
      for type <- [:bf16, :f16, :f8, :f8_e4m3fn], number <- [-0.99951171875, 0.1, 1.0625, 300] do
        expected = number |> Nx.tensor(type: type, backend: Nx.BinaryBackend) |> Nx.to_number()
        one = Nx.tensor([1], type: type)
        assert both_ways(&Nx.multiply(&1, Nx.tensor(number, type: type)), [one]) == [expected]

        # Nx promotes this type to f32 beside a float.
        if type != :f8_e4m3fn,
          do: assert(both_ways(&Nx.multiply(&1, number * 1.0), [one]) == [expected])
      end

      assert both_ways(&Nx.as_type(&1, :bf16), [Nx.tensor([-0.99951171875])]) == [-1.0]
    end

    test "normal draws in narrow floats are finite" do
      for type <- [:bf16, :f16] do
        draw = &elem(Nx.Random.normal(&1, shape: {10_000}, type: type), 0)
        draws = ExCubecl.jit_apply(draw, [Nx.Random.key(1)], device: @device)
        assert Enum.all?(Nx.to_flat_list(draws), &is_float/1)
      end
    end

    test "-0.0 is less than 0.0 in either order" do
      zeros = [Nx.tensor([0.0, -0.0]), Nx.tensor([-0.0, 0.0])]
      assert both_ways(&Nx.max/2, zeros) === [0.0, 0.0]
      assert both_ways(&Nx.min/2, zeros) === [-0.0, -0.0]
    end
  end
end
