defmodule Bench.GraphTest do
  # The ops and forms that no benchmark reaches, so that XLA's side is right for the next one.
  use ExUnit.Case

  import Bench.Input
  import Nx.Defn

  alias Bench.{Agreement, Peer}

  defn branches(x, limit) do
    {x, _limit} =
      while {x, limit}, step <- 0..5 do
        shared = Nx.sin(x)

        next =
          cond do
            step == 0 -> x
            step < limit -> if Nx.sum(x) > 0, do: shared * 2, else: Nx.exp(shared)
            true -> Nx.put_slice(x, [step - 4, 1], x[[step - 3, 0..1]] |> Nx.new_axis(0))
          end

        {next + shared, limit}
      end

    x
  end

  test "branches in a loop" do
    assert_agrees(&branches/2, [normal({3, 4}), integers({}, 3..3)])
  end

  test "containers, with vectorized tensors and an argument that is not read" do
    [x, y] = Peer.generate([normal({3, 4}), normal({4})])
    fun = fn %{a: a, b: {b, _unread}} -> %{sum: Nx.sum(a), both: {Nx.dot(a, b), b}} end
    assert_agrees_on(fun, [%{a: Nx.vectorize(x, :rows), b: {y, x}}])
  end

  test "mixed integer types" do
    inputs = [integers({9}, 1..200, :u8), integers({9}, -9..-1), integers({9}, 1..9, :u32)]

    assert_agrees(
      fn a, b, c ->
        {Nx.quotient(a, b), Nx.remainder(b, c), Nx.less(b, c), Nx.right_shift(b, 1),
         Nx.right_shift(a, 2), Nx.pow(c, 3), Nx.sign(a), Nx.abs(a), Nx.clip(b, -5, -2),
         Nx.population_count(c), Nx.count_leading_zeros(c), Nx.logical_xor(a, Nx.add(b, 1)),
         Nx.dot(a, b), Nx.eye({2, 3}), Nx.all(Nx.add(b, 1)), Nx.product(c)}
      end,
      inputs
    )
  end

  test "every float function" do
    names =
      ~w(exp expm1 log log1p sigmoid sqrt rsqrt cbrt sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc erf_inv floor ceil round negate is_nan is_infinity)a

    fun = fn x -> List.to_tuple(for name <- names, do: apply(Nx, name, [x])) end
    assert_agrees(fun, [uniform({50}, 0.1, 0.9)])
  end

  test "folds and windows" do
    assert_agrees(
      fn x, source ->
        scatter = [strides: [2, 2], padding: [{0, 0}, {1, 1}]]

        {Nx.reduce(x, 0, [axes: [1]], &Nx.add/2),
         Nx.window_reduce(x, -9, {2, 2}, [window_dilations: [1, 2]], &Nx.max/2),
         Nx.window_product(x, {2, 1}, padding: :same),
         Nx.window_scatter_min(x, source, 1, {2, 2}, scatter)}
      end,
      [normal({4, 6}), normal({2, 4})]
    )
  end

  test "ties in orders and extremes" do
    assert_agrees(
      &{Nx.argsort(&1, axis: 1, direction: :desc, stable: true), Nx.sort(&1, direction: :desc),
       Nx.argmax(&1, axis: 1, tie_break: :high), Nx.argmin(&1), Nx.top_k(&1, k: 3)},
      [integers({5, 20}, 0..3)]
    )
  end

  test "complex numbers and transforms" do
    assert_agrees(
      fn x ->
        z = Nx.fft(x, length: 8)

        {Nx.ifft(Nx.conjugate(z), axis: 0), Nx.abs(z), Nx.imag(z), Nx.real(z),
         Nx.ifft2(Nx.fft2(x, lengths: [6, 4])), Nx.irfft(Nx.rfft(x))}
      end,
      [normal({4, 6})]
    )
  end

  test "factors and solutions" do
    assert_agrees(
      fn a, b ->
        {q, r} = Nx.LinAlg.qr(a)

        {Nx.dot(q, r), Nx.abs(r), elem(Nx.LinAlg.eigh(a), 0), Nx.LinAlg.cholesky(a),
         Nx.LinAlg.solve(a, b), Nx.LinAlg.determinant(a),
         Nx.LinAlg.triangular_solve(a, b, left_side: false, lower: false)}
      end,
      [positive_definite({5, 5}), normal({5})]
    )
  end

  test "a wrong result is caught" do
    [x] = Peer.generate([normal({4})])
    reference = Peer.bind_graph(&Nx.sin/1, [x])
    assert_raise RuntimeError, ~r/output 0 is/, fn -> Agreement.check!(reference, Nx.cos(x)) end
  end

  defp assert_agrees(fun, inputs), do: assert_agrees_on(fun, Peer.generate(inputs))

  defp assert_agrees_on(fun, args) do
    outputs = ExCubecl.jit_apply(fun, args)

    for mode <- [:compiled, :eager],
        do: assert(Agreement.check!(Peer.bind_graph(fun, args, mode), outputs) == :ok)
  end
end
