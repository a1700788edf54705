defmodule ExCubecl.LinearAlgebraTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values

  alias Nx.LinAlg

  @tolerances [f32: 2.0e-5, f64: 1.0e-13, c64: 2.0e-5, c128: 1.0e-13]

  # Two matrices.
  defp batch(rows, columns, type, seed \\ 0) do
    real = noise({2, rows, columns}, seed, :f64)
    whole = if type in [:c64, :c128], do: Nx.complex(real, Nx.reverse(real)), else: real
    Nx.as_type(whole, type)
  end

  defp square(size, type), do: Nx.add(batch(size, size, type), Nx.multiply(Nx.eye(size), 3))
  defp product(a, b), do: Nx.dot(a, [2], [0], b, [1], [0])
  defp scaled(a, by), do: Nx.multiply(a, Nx.new_axis(by, 1))

  # Multiplies the factors back together on the binary backend.
  defp assert_factors(factor, a, tolerance, rebuild) do
    for {mode, factors} <- each_way(factor, [a]),
        do: assert_close(rebuild.(Nx.backend_copy(factors)), a, tolerance, mode)
  end

  for {type, tolerance} <- @tolerances do
    @type_name type
    @tolerance tolerance

    test "QR, LU, Cholesky and eigh of #{type} give back their operand" do
      for {rows, columns} <- [{5, 3}, {4, 4}], mode <- [:reduced, :complete] do
        a = batch(rows, columns, @type_name)
        assert_factors(&LinAlg.qr(&1, mode: mode), a, @tolerance, fn {q, r} -> product(q, r) end)
      end

      a = batch(5, 5, @type_name)
      assert_factors(&LinAlg.lu/1, a, @tolerance, fn {p, l, u} -> product(p, product(l, u)) end)

      positive = product(square(5, @type_name), LinAlg.adjoint(square(5, @type_name)))
      assert_factors(&LinAlg.cholesky/1, positive, @tolerance, &product(&1, LinAlg.adjoint(&1)))

      assert_factors(&LinAlg.eigh/1, positive, @tolerance, fn {values, vectors} ->
        product(scaled(vectors, values), LinAlg.adjoint(vectors))
      end)
    end

    test "solve and determinant of #{type}" do
      for size <- 1..5 do
        {a, b} = {square(size, @type_name), batch(size, 3, @type_name, 1)}

        for {mode, x} <- each_way(&LinAlg.solve/2, [a, b]),
            do: assert_close(product(a, Nx.backend_copy(x)), b, @tolerance, mode)

        if size > 1, do: assert_like_nx(&LinAlg.determinant/1, [a], max(@tolerance, 1.0e-6))
      end
    end

    test "every form of triangular_solve of #{type}" do
      for lower <- [true, false],
          left_side <- [true, false],
          transform_a <- [:none, :transpose],
          b <- [
            if(left_side, do: batch(4, 3, @type_name), else: batch(3, 4, @type_name)),
            noise({2, 4})
          ] do
        opts = [lower: lower, left_side: left_side, transform_a: transform_a]

        assert_like_nx(
          &LinAlg.triangular_solve(&1, &2, opts),
          [square(4, @type_name), b],
          @tolerance
        )
      end
    end
  end

  test "SVD gives back its operand, in every shape" do
    for {rows, columns} <- [{5, 3}, {3, 5}, {4, 4}], full? <- [true, false] do
      k = min(rows, columns)

      assert_factors(
        &LinAlg.svd(&1, full_matrices?: full?),
        batch(rows, columns, :f32),
        2.0e-5,
        fn
          {u, s, vt} -> product(scaled(u[[.., .., 0..(k - 1)]], s), vt[[.., 0..(k - 1)]])
        end
      )
    end
  end

  for device <- ExCubecl.TestDevices.all() do
    describe "on #{inspect(device)}," do
      @describetag device: device, capture_log: true
      if device != :cpu, do: @describetag(:gpu)

      test "pinv and least_squares leave out a direction that is only rounding", %{device: device} do
        for type <- [:f32, :f64], scale <- [1, 1.0e12] do
          a = Nx.tensor([[0.1, 0.3], [0.3, 0.9]], type: type)
          scale = Nx.tensor(scale, type: type)
          assert_gives(&Nx.multiply(LinAlg.pinv(Nx.multiply(&1, &2)), &2), [a, scale], a, device)
        end

        # The centred columns of a one-hot feature sum to zero.
        categories = Nx.tensor([0, 1, 2, 0, 1, 2, 0])
        x = Nx.equal(Nx.new_axis(categories, 1), Nx.iota({3}))
        centred = &Nx.subtract(&1, Nx.mean(&1, axes: [0]))
        fit = &LinAlg.least_squares(centred.(&1), centred.(&2))
        assert_gives(fit, [x, Nx.multiply(categories, 4)], Nx.f32([-4, 0, 4]), device)
      end

      test "a singular matrix has no determinant and no inverse", %{device: device} do
        for size <- 4..6 do
          a = Nx.add(Nx.iota({size, size}), 1)
          assert_gives(&LinAlg.determinant/1, [a], Nx.f32(0), device)
          assert_gives(&Nx.all(Nx.is_nan(LinAlg.invert(&1))), [a], Nx.u8(1), device)
        end

        a = Nx.make_diagonal(Nx.f64([1.0e200, 1.0e200, 0, 1]))
        assert_gives(&LinAlg.determinant/1, [a], Nx.f64(0), device)
      end

      test "a small determinant of integers is exact", %{device: device} do
        a = Nx.tensor([[10_001, 10_000], [10_000, 9999]])
        assert_gives(&LinAlg.determinant/1, [a], Nx.f32(-1), device)
        a = Nx.multiply(Nx.eye(3), 2 ** 30)
        assert_gives(&LinAlg.determinant/1, [a], Nx.f32(2 ** 90), device)
      end
    end
  end

  defp assert_gives(fun, args, expected, device) do
    for {mode, actual} <- each_way(fun, args, device),
        do: assert_close(actual, expected, 1.0e-5, mode)
  end

  test "the reduced SVD and eigh give exact zeros beyond the rank of each matrix" do
    for type <- [:f32, :f64], {rows, columns} <- [{3, 3}, {9, 5}, {5, 9}, {20, 20}] do
      scales = Nx.reshape(Nx.f64([1, 1.0e-9]), {2, 1, 1})
      a = product(Nx.multiply(batch(rows, 2, :f64), scales), batch(2, columns, :f64, 1))
      gram = product(a, LinAlg.adjoint(a))
      rank = &Nx.sum(Nx.not_equal(&1, 0), axes: [1])
      singular_values = &elem(LinAlg.svd(&1, full_matrices?: false), 1)
      assert_gives(&rank.(singular_values.(&1)), [Nx.as_type(a, type)], Nx.u32([2, 2]), :cpu)

      assert_gives(
        &rank.(elem(LinAlg.eigh(&1), 0)),
        [Nx.as_type(gram, type)],
        Nx.u32([2, 2]),
        :cpu
      )
    end
  end

  test "small values that are sound, or asked for, are kept" do
    for {fun, values} <- [
          {&elem(LinAlg.svd(&1), 1), Nx.f32([1, 1.0e-9])},
          {&elem(LinAlg.svd(&1, full_matrices?: false), 1), Nx.f32([1, 1.0e-6])},
          {&elem(LinAlg.svd(&1, full_matrices?: false), 1), Nx.f64([1, 1.0e-12])},
          {&elem(LinAlg.eigh(&1), 0), Nx.f32([1, 1.0e-6])},
          {&elem(LinAlg.eigh(&1), 0), Nx.f32([1.0e9, 1])},
          {&elem(LinAlg.eigh(&1, eps: 0), 0), Nx.f32([1, 1.0e-9])}
        ],
        {mode, actual} <- each_way(fun, [Nx.make_diagonal(values)]),
        do: assert_close(actual, values, 0.0, mode)

    a = Nx.f32([[1, 1], [1.0e-30, 2.0e-30]])
    assert_gives(&elem(LinAlg.lu(&1), 2)[1][1], [a], Nx.f32(1.0e-30), :cpu)
  end

  test "QR has Nx's signs where a column's tail cancels" do
    a = Nx.tensor([[1, -1, 4], [1, 4, -2], [1, 4, 2], [1, -1, 0]])
    assert_like_nx(&LinAlg.qr(&1, mode: :complete), [a])
  end

  if Version.match?("#{Application.spec(:nx, :vsn)}", "< 0.13.0"),
    do: @tag(skip: "Nx has no rule for this gradient")

  test "the gradient of eigh does not depend on the signs of the eigenvectors" do
    for size <- [1, 3, 8], type <- [:f32, :f64] do
      {a, weights} = {batch(size, size, type), batch(size, size, type, 1)}

      gradient = fn square ->
        loss = &Nx.sum(Nx.multiply(square.(Nx.add(&1, LinAlg.adjoint(&1))), &2))

        ExCubecl.jit_apply(fn a, weights -> Nx.Defn.grad(a, &loss.(&1, weights)) end, [a, weights])
      end

      through_eigh = fn a ->
        {values, vectors} = LinAlg.eigh(a)
        product(scaled(vectors, Nx.pow(values, 2)), LinAlg.adjoint(vectors))
      end

      assert_close(gradient.(through_eigh), gradient.(&product(&1, &1)), 1.0e-4, {size, type})
    end
  end

  test "an eager solve raises for a singular matrix whose elimination rounds" do
    a = Nx.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 9]], backend: ExCubecl.Backend)
    assert_raise ArgumentError, ~r/singular/, fn -> LinAlg.solve(a, Nx.tensor([1, 2, 4])) end
  end

  test "Cholesky gives a column of zeros for a zero pivot" do
    for size <- [3, 40], type <- [:f32, :c128] do
      kept = Nx.not_equal(Nx.iota({size}), 1)

      factor =
        1 |> Nx.broadcast({size, size}) |> Nx.tril() |> Nx.multiply(kept) |> Nx.as_type(type)

      assert_gives(&LinAlg.cholesky/1, [Nx.dot(factor, [1], factor, [1])], factor, :cpu)
    end
  end

  test "integers, narrow floats and vectorized tensors are promoted as Nx does" do
    a = Nx.tensor([[[4, 1], [1, 3]], [[2, 0], [0, 5]]])

    for fun <- [&LinAlg.cholesky/1, &LinAlg.determinant/1, &LinAlg.invert/1, &LinAlg.lu/1] do
      assert_like_nx(fun, [Nx.vectorize(a, :batch)])
    end

    assert_like_nx(&LinAlg.cholesky/1, [Nx.as_type(a, :bf16)], 1.0e-2)
  end
end
