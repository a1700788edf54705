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

  test "integers, narrow floats and vectorized tensors are promoted as Nx does" do
    a = Nx.tensor([[[4, 1], [1, 3]], [[2, 0], [0, 5]]])

    for fun <- [&LinAlg.cholesky/1, &LinAlg.determinant/1, &LinAlg.invert/1, &LinAlg.lu/1] do
      assert_like_nx(fun, [Nx.vectorize(a, :batch)])
    end

    assert_like_nx(&LinAlg.cholesky/1, [Nx.as_type(a, :bf16)], 1.0e-2)
  end
end
