defmodule ExCubecl.StencilTest do
  use ExUnit.Case, async: true

  import Nx.Defn

  deftransformp smooth(x, axis) do
    [a, b, c] =
      for at <- 0..2, do: Nx.slice_along_axis(x, at, Nx.axis_size(x, axis) - 2, axis: axis)

    b |> Nx.multiply(2) |> Nx.add(a) |> Nx.add(c)
  end

  defn blur(image) do
    sums = image |> Nx.as_type(:s32) |> smooth(0) |> smooth(1)
    Nx.as_type((sums + 8) >>> 4, :u8)
  end

  defn mix(pixels, matrix), do: Nx.dot(pixels, matrix)

  defp bytes(shape) do
    data = for at <- 1..Tuple.product(shape), into: <<>>, do: <<:erlang.phash2(at, 256)>>
    data |> Nx.from_binary(:u8, backend: Nx.BinaryBackend) |> Nx.reshape(shape)
  end

  defp assert_exact(fun, args) do
    expected =
      Nx.with_default_backend(Nx.BinaryBackend, fn ->
        Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator)
      end)

    actual = Nx.Defn.jit_apply(fun, args, compiler: ExCubecl, device: :cpu)
    assert Nx.to_binary(actual) == Nx.to_binary(expected)
  end

  test "a separable stencil is exact, and on the CPU stores nothing between its passes" do
    assert_exact(&blur/1, [bytes({9, 333, 3})])
    frame = Nx.template({720, 1280, 3}, :u8)
    assert [_only] = ExCubecl.explain(&blur/1, [frame], device: :cpu).kernels
  end

  test "a colour matrix on many pixels is exact" do
    [pixels, matrix] = for shape <- [{4100, 3}, {3, 4}], do: Nx.as_type(bytes(shape), :f32)
    assert_exact(&mix/2, [pixels, matrix])
  end
end
