# Trains a small network with Axon to tell three interleaved spirals apart. Needs no download.
#
#     make example NAME=axon_training
Code.require_file("support/options.exs", __DIR__)
Examples.Options.use_device()

defmodule Examples.Spirals do
  @moduledoc "An endless supply of noisy points on three spirals, with one-hot labels."

  import Nx.Defn

  @arms 3
  @batch_size 256

  @spec batches(integer()) :: Enumerable.t()
  def batches(seed), do: Stream.unfold(Nx.Random.key(seed), &batch/1)

  defnp batch(key) do
    {arm, key} = Nx.Random.randint(key, 0, @arms, shape: {@batch_size, 1})
    {radius, key} = Nx.Random.uniform(key, 0.1, 1, shape: {@batch_size, 1})
    {noise, key} = Nx.Random.normal(key, 0, 0.02, shape: {@batch_size, 2})
    angle = 2 * Nx.Constants.pi() * (radius + arm / @arms)
    points = radius * Nx.concatenate([Nx.cos(angle), Nx.sin(angle)], axis: 1) + noise
    {{points, arm == Nx.iota({1, @arms})}, key}
  end
end

model =
  Axon.input("points", shape: {nil, 2})
  |> Axon.dense(64, activation: :relu)
  |> Axon.dropout(rate: 0.05)
  |> Axon.dense(64, activation: :relu)
  |> Axon.dense(3, activation: :softmax)

options = Nx.Defn.default_options()
optimizer = Polaris.Optimizers.adam(learning_rate: 0.01)

trained =
  model
  |> Axon.Loop.trainer(:categorical_cross_entropy, optimizer)
  |> Axon.Loop.metric(:accuracy)
  |> Axon.Loop.run(
    Examples.Spirals.batches(1),
    Axon.ModelState.empty(),
    [epochs: 3, iterations: 200] ++ options
  )

{points, labels} = Enum.at(Examples.Spirals.batches(2), 0)
accuracy = Axon.Metrics.accuracy(labels, Axon.predict(model, trained, points, options))
IO.puts("\nAccuracy on new points: #{Float.round(100 * Nx.to_number(accuracy), 1)}%")
