defmodule Bench.AxonTrainingTest do
  # Dropout masks and initial states come from keys inside Axon, so the reference is the same
  # training run on Nx's own evaluator and binary backend, at sizes that those can manage.
  use ExUnit.Case

  alias Bench.{Input, Peer}

  test "an MLP with dropout" do
    Axon.input("x")
    |> Axon.dense(16, activation: :relu)
    |> Axon.dropout(rate: 0.25, seed: 1)
    |> assert_trains_alike({8, 12})
  end

  test "a CNN with batch norm" do
    Axon.input("x")
    |> Axon.conv(4, kernel_size: 3, padding: :same, use_bias: false)
    |> Axon.batch_norm()
    |> Axon.relu()
    |> Axon.max_pool(kernel_size: 2)
    |> Axon.conv(4, kernel_size: 2, strides: 2, activation: :tanh)
    |> Axon.flatten()
    |> assert_trains_alike({4, 8, 8, 2})
  end

  test "an LSTM" do
    {sequence, _state} = Axon.lstm(Axon.input("x"), 6, seed: 1)
    sequence |> Axon.flatten() |> assert_trains_alike({4, 5, 3})
  end

  defp assert_trains_alike(features, shape) do
    model = Axon.dense(features, 3, activation: :softmax)
    [x, labels] = Peer.generate([Input.normal(shape), Input.integers({elem(shape, 0), 1}, 0..2)])
    batch = {x, Nx.equal(labels, Nx.iota({1, 3}))}

    {init, _predict} = Axon.build(model, compiler: ExCubecl, seed: 1)
    initial = init.(x, Axon.ModelState.empty())
    actual = train(model, initial, batch, ExCubecl)

    Nx.with_default_backend(Nx.BinaryBackend, fn ->
      {initial, batch, actual} = Nx.backend_copy({initial, batch, actual}, Nx.BinaryBackend)
      expected = train(model, initial, batch, Nx.Defn.Evaluator)
      assert distance(initial, expected) > 0.01
      assert distance(actual, expected) <= 1.0e-4
    end)
  end

  defp train(model, state, batch, compiler) do
    model
    |> Axon.Loop.trainer(:categorical_cross_entropy, Polaris.Optimizers.adam(learning_rate: 0.01),
      log: 0,
      seed: 1
    )
    |> Axon.Loop.run(List.duplicate(batch, 4), state, compiler: compiler)
  end

  defp distance(left, right),
    do: Enum.max(Enum.zip_with(values(left), values(right), &abs(&1 - &2)))

  defp values(state), do: state.data |> Peer.leaves() |> Enum.flat_map(&Nx.to_flat_list/1)
end
