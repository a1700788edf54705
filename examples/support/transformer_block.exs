defmodule Examples.TransformerBlock do
  @moduledoc "The demo's program: a causal, pre-norm transformer block in plain `defn`."

  import Nx.Defn

  @width 128
  @heads 4
  @hidden 4 * @width

  @doc "The arguments of `forward/4`."
  @spec templates() :: [Nx.Container.t()]
  def templates do
    f32 = &Nx.template(&1, :f32)
    dense = &{f32.({&1, &2}), f32.({&2})}
    norm = {f32.({@width}), f32.({@width})}
    square = dense.(@width, @width)

    [
      f32.({4, 256, @width}),
      {norm, norm},
      {square, square, square, square},
      {dense.(@width, @hidden), dense.(@hidden, @width)}
    ]
  end

  defn forward(x, {first_norm, second_norm}, projections, {expand, contract}) do
    x = x + attention(layer_norm(x, first_norm), projections)
    x + (x |> layer_norm(second_norm) |> dense(expand) |> gelu() |> dense(contract))
  end

  defnp attention(x, {query, key, value, output}) do
    {_batch, length, _width} = Nx.shape(x)
    scores = Nx.dot(heads(x, query), [3], [0, 1], heads(x, key), [3], [0, 1])
    visible = Nx.iota({length, 1}) >= Nx.iota({1, length})
    mask = Nx.select(visible, 0, Nx.Constants.min_finite(:f32))

    (scores * Nx.rsqrt(@width / @heads) + mask)
    |> softmax()
    |> Nx.dot([3], [0, 1], heads(x, value), [2], [0, 1])
    |> Nx.transpose(axes: [0, 2, 1, 3])
    |> Nx.reshape(x)
    |> dense(output)
  end

  defnp heads(x, projection) do
    {batch, length, _width} = Nx.shape(x)

    x
    |> dense(projection)
    |> Nx.reshape({batch, length, @heads, :auto})
    |> Nx.transpose(axes: [0, 2, 1, 3])
  end

  defnp dense(x, {kernel, bias}), do: Nx.dot(x, kernel) + bias

  defnp gelu(x), do: (1 + Nx.erf(x / Nx.sqrt(2))) * x / 2

  defnp softmax(x) do
    exponentials = Nx.exp(x - Nx.reduce_max(x, axes: [-1], keep_axes: true))
    exponentials / Nx.sum(exponentials, axes: [-1], keep_axes: true)
  end

  defnp layer_norm(x, {gain, bias}) do
    centred = x - Nx.mean(x, axes: [-1], keep_axes: true)
    variance = Nx.mean(centred ** 2, axes: [-1], keep_axes: true)
    centred * Nx.rsqrt(variance + 1.0e-5) * gain + bias
  end
end
