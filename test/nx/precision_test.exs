defmodule ExCubecl.PrecisionTest do
  use ExUnit.Case, async: true

  @moduletag :tmp_dir

  setup %{tmp_dir: folder} do
    [x, weights] =
      for shape <- [{96, 300}, {300, 130}],
          do: shape |> Nx.iota(type: :f32, backend: ExCubecl.Backend) |> Nx.sin()

    %{x: x, weights: weights, path: Path.join(folder, "product.excubecl")}
  end

  defp product(x, weights, opts), do: ExCubecl.jit_apply(&Nx.dot/2, [x, weights], opts)

  test "EXLA's values are exact, even after a coarse call", %{x: x, weights: weights} do
    exact = Nx.to_binary(product(x, weights, []))
    product(x, weights, precision: :bf16)

    for precision <- [:default, :high, :highest],
        do: assert(Nx.to_binary(product(x, weights, precision: precision)) == exact)
  end

  test "a coarse product is within two roundings of each term", %{x: x, weights: weights} do
    exact = product(x, weights, [])
    bound = Nx.multiply(product(Nx.abs(x), Nx.abs(weights), []), 1 / 127)

    for precision <- [:bf16, :int8] do
      error = Nx.abs(Nx.subtract(product(x, weights, precision: precision), exact))
      assert Nx.to_number(Nx.all(Nx.less_equal(error, bound))) == 1
    end
  end

  test "an explanation shows it", %{x: x, weights: weights} do
    assert ExCubecl.explain(&Nx.dot/2, [x, weights], precision: :int8).steps =~ "allow int8"
    refute ExCubecl.explain(&Nx.dot/2, [x, weights]).steps =~ "allow"
  end

  test "an exported file keeps it", %{x: x, weights: weights, path: path} do
    :ok = ExCubecl.export(&Nx.dot/2, [Nx.to_template(x), weights], path, precision: :bf16)
    {:ok, program} = ExCubecl.load(path, device: :cpu)
    {:ok, [result]} = ExCubecl.run(program, [x])
    expected = product(x, weights, precision: :bf16, device: :cpu)
    assert Nx.to_binary(result) == Nx.to_binary(expected)
  end

  test "any other value is refused", %{x: x, weights: weights, path: path} do
    message = "expected :precision to be :default, :high, :highest, :bf16 or :int8, got: :f16"

    for call <- [&ExCubecl.jit_apply/3, &ExCubecl.explain/3, &ExCubecl.profile/3] do
      assert_raise ArgumentError, message, fn ->
        call.(&Nx.dot/2, [x, weights], precision: :f16)
      end
    end

    assert ExCubecl.export(&Nx.dot/2, [x, weights], path, precision: :f16) == {:error, message}
  end
end
