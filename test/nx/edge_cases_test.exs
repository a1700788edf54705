defmodule ExCubecl.EdgeCasesTest do
  use ExUnit.Case, async: true
  use ExCubecl.Test.EdgeCases, device: :cpu

  import ExCubecl.Test.Values

  test "the last duplicate of indexed_put wins on the CPU" do
    args = [Nx.tensor([0, 0]), Nx.tensor([[1], [1], [1]]), Nx.tensor([1, 2, 3])]

    for {_mode, result} <- each_way(&Nx.indexed_put/3, args),
        do: assert(elements(result) == [0, 3])
  end

  test "subnormals survive on the CPU" do
    smallest = Nx.from_binary(<<1::32-native>>, :f32)

    for {_mode, result} <- each_way(&Nx.add(&1, &1), [smallest]),
        do: assert(Nx.to_binary(result) == <<2::32-native>>)
  end

  test "the sum of 50 million f32 ones is exact" do
    one = Nx.tensor(1.0, backend: ExCubecl.Backend)
    assert Nx.to_number(Nx.sum(Nx.broadcast(one, {50_000_000}))) == 5.0e7
    assert Nx.to_number(ExCubecl.jit(&Nx.sum(Nx.broadcast(&1, {50_000_000}))).(one)) == 5.0e7
  end

  test "a singular solve raises when eager, and is not finite when compiled" do
    a = Nx.tensor([[1.0, 0.0], [1.0, 0.0]], backend: ExCubecl.Backend)
    b = Nx.tensor([1.0, 2.0], backend: ExCubecl.Backend)

    for solve <- [&Nx.LinAlg.triangular_solve/2, &Nx.LinAlg.solve/2] do
      assert_raise ArgumentError, "can't solve for singular matrix", fn -> solve.(a, b) end
      refute Enum.all?(elements(ExCubecl.jit(solve).(a, b)), &is_number/1)
    end
  end

  test "fft on a leading axis at rank 3 keeps the order of the others" do
    signal = noise({4, 2, 3})
    expected = signal |> Nx.transpose() |> Nx.fft() |> Nx.transpose()

    for {_mode, result} <- each_way(&Nx.fft(&1, axis: 0), [signal]),
        do: assert_close(result, expected)
  end

  test "argmax of a fused bf16 result is that of the stored result" do
    [x, y] = for seed <- 1..2, do: noise({8, 300}, seed, :bf16)
    expected = Nx.argmax(Nx.multiply(Nx.backend_copy(x, ExCubecl.Backend), y), axis: 1)

    for {_mode, result} <- each_way(&Nx.argmax(Nx.multiply(&1, &2), axis: 1), [x, y]),
        do: assert_close(result, expected)
  end

  test "a multiply-add that several kernels read equals its own maximum" do
    extremes = fn x ->
      product = Nx.multiply(x, Nx.mean(Nx.abs(x), axes: [0]))
      sum = Nx.add(product, Nx.mean(x, axes: [0]))
      is_greatest = Nx.equal(sum, Nx.reduce_max(sum, axes: [0]))
      {Nx.argmax(sum, axis: 0), Nx.any(is_greatest, axes: [0]), Nx.sum(product, axes: [0])}
    end

    x = noise({50, 64})

    for {_mode, {positions, found, _}} <- each_way(extremes, [x]) do
      assert elements(positions) == elements(Nx.argmax(x, axis: 0))
      assert elements(found) == List.duplicate(1, 64)
    end
  end

  test "argmax and argmin with keep_axis and no axis take all of a vectorized tensor" do
    for shape <- [{2, 12}, {2, 3, 4}, {2, 3, 2, 2}], extreme <- [&Nx.argmax/2, &Nx.argmin/2] do
      tensor = Nx.vectorize(noise(shape), :batch)

      for {_mode, result} <- each_way(&extreme.(&1, keep_axis: true), [tensor]) do
        assert result.shape == Tuple.duplicate(1, tuple_size(shape) - 1)
        assert elements(result) == elements(extreme.(tensor, []))
      end
    end
  end

  test "any rank works" do
    shape = Tuple.duplicate(2, 10)
    assert_like_nx(&Nx.sum(Nx.add(Nx.transpose(&1), &1), axes: [0, 3, 9]), [noise(shape)])
  end
end
