defmodule Bench.Programs.Training do
  @moduledoc """
  One Adam step of an Axon model. The inputs are a batch, its labels, then the kernel and bias
  of each layer; the outputs are the loss, the new parameters and the optimiser's state.
  """

  import Bench.Input

  alias Bench.{Call, Program}

  @layers ~w(first second third)

  @spec programs() :: [Program.t()]
  def programs do
    [
      program(:mlp_step, mlp(), {128, 784}, [{784, 512}, {512, 256}, {256, 10}]),
      program(:cnn_step, cnn(), {32, 28, 28, 1}, [{3, 3, 1, 32}, {3, 3, 32, 64}, {3136, 10}])
    ]
  end

  defp mlp do
    Axon.input("x")
    |> Axon.dense(512, name: "first", activation: :relu)
    |> Axon.dense(256, name: "second", activation: :relu)
    |> Axon.dense(10, name: "third")
  end

  defp cnn do
    Axon.input("x")
    |> Axon.conv(32, name: "first", kernel_size: 3, padding: :same, activation: :relu)
    |> Axon.max_pool(kernel_size: 2)
    |> Axon.conv(64, name: "second", kernel_size: 3, padding: :same, activation: :relu)
    |> Axon.max_pool(kernel_size: 2)
    |> Axon.flatten()
    |> Axon.dense(10, name: "third")
  end

  defp program(name, model, batch_shape, kernel_shapes) do
    parameters =
      Enum.flat_map(kernel_shapes, fn shape ->
        [weights(shape), normal({elem(shape, tuple_size(shape) - 1)}, :f32, 0.1)]
      end)

    %Program{
      class: :training,
      name: name,
      inputs: [normal(batch_shape), integers({elem(batch_shape, 0)}, 0..9) | parameters],
      prepare: &prepare(model, &1)
    }
  end

  defp prepare(model, [x, labels | parameters]) do
    {_init, predict} = Axon.build(model, mode: :train)
    # The first step is near rate * sign(gradient). With the default epsilon, rounding in a
    # tiny gradient would move it by more than the tolerance.
    {init, update} = Polaris.Optimizers.adam(learning_rate: 1.0e-3, eps: 1.0e-4)
    parameters = by_layer(parameters)

    step = fn x, labels, parameters, state ->
      {loss, gradients} = Nx.Defn.value_and_grad(parameters, &loss(predict, &1, x, labels))
      {updates, state} = update.(gradients, state, parameters)
      {loss, Polaris.Updates.apply_updates(parameters, updates), state}
    end

    state = Nx.Defn.jit_apply(init, [parameters], compiler: ExCubecl)
    Call.compiled(step, [x, labels, parameters, state])
  end

  defp loss(predict, parameters, x, labels) do
    %{prediction: logits} = predict.(Axon.ModelState.new(parameters), x)
    opts = [sparse: true, from_logits: true, reduction: :mean]
    Axon.Losses.categorical_cross_entropy(labels, logits, opts)
  end

  defp by_layer(parameters) do
    for {layer, [kernel, bias]} <- Enum.zip(@layers, Enum.chunk_every(parameters, 2)),
        into: %{} do
      {layer, %{"kernel" => kernel, "bias" => bias}}
    end
  end
end
