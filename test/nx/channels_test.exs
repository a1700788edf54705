defmodule ExCubecl.ChannelsTest do
  # Rows of a few channels are moved several at a time, and worked on one channel at a time.
  use ExUnit.Case, async: true

  import Nx.Defn

  deftransformp roll(x, shift) do
    {front, back} = Nx.split(x, shift, axis: 1)
    Nx.concatenate([back, front], axis: 1)
  end

  defn rearranged(x) do
    {first, rest} = Nx.split(x, 1, axis: 1)

    [
      Nx.reverse(x, axes: [1]),
      Nx.reverse(rest, axes: [0]),
      Nx.max(first, rest),
      Nx.concatenate([rest, first, first], axis: 1),
      Nx.pad(x, 7, [{0, 0, 0}, {1, 0, 1}])
    ]
    |> to_tuple()
  end

  deftransformp(to_tuple(list), do: List.to_tuple(list))

  defn(crossed(x), do: roll(x, 1) * roll(x + 1, -1) - roll(x, -1) * roll(x, 1))

  defp check(fun, shape, type) do
    x = shape |> Nx.iota(backend: Nx.BinaryBackend) |> Nx.remainder(11) |> Nx.as_type(type)

    expected =
      Nx.with_default_backend(Nx.BinaryBackend, fn ->
        Nx.Defn.jit_apply(fun, [x], compiler: Nx.Defn.Evaluator)
      end)

    assert Nx.backend_copy(ExCubecl.jit_apply(fun, [x]), Nx.BinaryBackend) == expected
  end

  test "elements of each size change places" do
    for type <- [:u8, :s16, :f32, :f64], channels <- 2..5 do
      check(&rearranged/1, {331, channels}, type)
    end
  end

  test "products of rolled channels" do
    for channels <- 2..4, do: check(&crossed/1, {4201, channels}, :f32)
  end
end
