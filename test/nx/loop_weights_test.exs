defmodule ExCubecl.LoopWeightsTest do
  # A loop that reads narrow weights, as one that generates text does, holds no wide copies of them.
  use ExUnit.Case, async: true

  import Nx.Defn

  @size 1536
  @layers 6
  @wide_layer 4 * @size * @size

  defn repeat(x, weights, trips, opts \\ []) do
    {x, _weights, _trips} =
      while {x, weights, trips}, trips > 0 do
        {layers(x, weights, opts[:layer]), weights, trips - 1}
      end

    x
  end

  deftransformp layers(x, weights, layer),
    do: weights |> Tuple.to_list() |> Enum.reduce(x, &Nx.tanh(layer.(&2, &1)))

  defp peak_bytes(type, layer, rows \\ 1) do
    weights = Tuple.duplicate(Nx.template({@size, @size}, type), @layers)
    arguments = [Nx.template({rows, @size}, :f32), weights, Nx.template({}, :s32)]
    ExCubecl.explain(&repeat(&1, &2, &3, layer: layer), arguments, device: :cpu).peak_bytes
  end

  for type <- [:bf16, :f16, :s8] do
    test "products and gathers read #{type} as it is stored" do
      token = &Nx.argmax(&1, axis: 1)

      for layer <- [
            &Nx.dot(&1, Nx.as_type(&2, :f32)),
            &Nx.dot(&1, Nx.transpose(Nx.as_type(&2, :f32))),
            &Nx.multiply(Nx.dot(&1, Nx.as_type(&2, :f32)), 0.5),
            &Nx.dot(&1, Nx.multiply(Nx.as_type(&2, :f32), 0.5)),
            &Nx.dot(&1, [1], Nx.multiply(Nx.as_type(&2, :f32), Nx.transpose(&1)), [1]),
            &Nx.take(Nx.as_type(&2, :f32), token.(&1)),
            &Nx.take(Nx.multiply(Nx.as_type(&2, :f32), 0.5), token.(&1)),
            &Nx.take(Nx.multiply(Nx.as_type(&2, :f32), Nx.transpose(&1)), token.(&1))
          ],
          do: assert(peak_bytes(unquote(type), layer) < @wide_layer / 100)
    end
  end

  test "rows that are taken before they are widened have the same bits" do
    table = Nx.subtract(Nx.iota({9, 4}, type: :s8), Nx.s8(17))
    scales = Nx.divide(Nx.iota({9, 1}), 7)
    take = &Nx.take(Nx.multiply(Nx.subtract(Nx.as_type(&1, :f32), 3), &2), &3)
    arguments = [table, scales, Nx.tensor([8, 0, 8, 3])]
    result = ExCubecl.jit_apply(take, arguments, device: :cpu)
    assert Nx.to_binary(result) == Nx.to_binary(apply(take, arguments))
  end

  test "for several rows, weights that are scaled first are widened one at a time" do
    assert peak_bytes(:s8, &Nx.dot(&1, Nx.multiply(Nx.as_type(&2, :f32), 0.5)), 8) <
             1.1 * @wide_layer
  end

  test "one row times weights that are scaled first is the product of the scaled weights" do
    weights = Nx.as_type(Nx.remainder(Nx.iota({300, 260}, backend: ExCubecl.Backend), 101), :s8)
    x = Nx.remainder(Nx.iota({1, 300}, type: :f32, backend: ExCubecl.Backend), 7)
    product = &Nx.dot(&1, Nx.multiply(Nx.as_type(&2, :f32), 0.25))
    result = ExCubecl.jit_apply(product, [x, weights], device: :cpu)
    assert Nx.to_binary(result) == Nx.to_binary(product.(x, weights))
  end
end
