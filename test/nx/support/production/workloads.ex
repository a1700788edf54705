defmodule ExCubecl.Production.Workloads do
  @moduledoc false
  # The functions that the production tests run, each with an answer that is easy to check.

  import Nx.Defn

  alias ExCubecl.Backend

  defn(affine(x), do: x * 2 + 1)

  defn(endless(x), do: while(x, Nx.sum(x) == Nx.sum(x), do: -x))

  @doc "Adds 1 to each element in turn, in place."
  defn increment(x) do
    {x, _i} =
      while {x, i = 0}, i < Nx.size(x) do
        {Nx.put_slice(x, [i], Nx.slice(x, [i], [1]) + 1), i + 1}
      end

    x
  end

  defn descend(weights, x) do
    {loss, gradient} = value_and_grad(weights, &Nx.mean((Nx.tanh(Nx.dot(x, &1)) - x / 2) ** 2))
    {loss, weights - gradient}
  end

  @doc "A step from weights to a loss and better weights, and the first weights."
  def trainer(device, width) do
    x = Nx.sin(Nx.iota({32, width}, type: :f32, backend: {Backend, device: device}))

    {&ExCubecl.jit_apply(fn weights, x -> descend(weights, x) end, [&1, x], device: device),
     Nx.broadcast(x[0][0], {width, width})}
  end

  @doc "Starts a serving of `affine/1` that outlives the caller."
  def serve(name, device) do
    compile = fn opts ->
      run = Nx.Defn.compile(&affine/1, [Nx.template({4, 3}, :s32)], opts)
      &run.(Nx.Batch.pad(&1, 4 - &1.size))
    end

    serving =
      compile
      |> Nx.Serving.new(compiler: ExCubecl, device: device)
      |> Nx.Serving.client_postprocessing(fn {result, _}, _ ->
        {node(), Nx.to_flat_list(result)}
      end)

    {:ok, pid} =
      Nx.Serving.start_link(serving: serving, name: name, batch_size: 4, batch_timeout: 1)

    Process.unlink(pid)
  end

  @doc "Asks a serving, checks its answer, and gives the node that answered."
  def ask(name, n) do
    {node, answer} = Nx.Serving.batched_run(name, Nx.Batch.stack([Nx.tensor([n, 0, -n])]))
    true = answer == [2 * n + 1, 1, 1 - 2 * n]
    node
  end
end
