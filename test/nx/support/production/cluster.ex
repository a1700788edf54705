defmodule ExCubecl.Production.Cluster do
  @moduledoc false
  # What one node does with another.

  alias ExCubecl.Backend
  alias ExCubecl.Production.Workloads

  def tensor(device), do: Nx.tensor([1, 2, 3], backend: {Backend, device: device})

  @doc "Has the other node make a tensor, and keep it or not. Then uses it here."
  def use_remote_tensor(other, device, keep?) do
    tensor = :erpc.call(other, __MODULE__, :lend, [device, keep?])
    unless keep?, do: :erpc.call(other, __MODULE__, :collect, [])
    uses = [& &1, &Nx.add(&1, 0), &Nx.reshape(&1, {3, 1}), ExCubecl.jit(& &1), &Nx.backend_copy/1]
    Enum.map(uses, &Nx.to_flat_list(&1.(tensor)))
  rescue
    error in ExCubecl.Error -> error
  end

  @doc "Whether each use of a quantised tensor from the other node gives what it gives there."
  def use_remote_quantized(other, device) do
    {tensor, expected} = :erpc.call(other, __MODULE__, :lend_quantized, [device])
    Enum.zip_with(use_quantized(tensor), expected, &==/2)
  end

  def lend_quantized(device) do
    tensor = {64, 64} |> Nx.iota(type: :f32, backend: {Backend, device: device})
    tensor = ExCubecl.quantize(tensor, bits: 4)
    :persistent_term.put({__MODULE__, :quantized}, tensor)
    {tensor, use_quantized(tensor)}
  end

  defp use_quantized(tensor) do
    copy = &Nx.backend_copy(&1, Backend)

    uses = [
      & &1,
      &Nx.add(&1, 1),
      &Nx.transpose/1,
      ExCubecl.jit(& &1),
      ExCubecl.jit(&Nx.negate/1),
      copy
    ]

    Enum.map(uses, &Nx.to_binary(&1.(tensor)))
  end

  def lend(device, keep?),
    do: tap(tensor(device), &(keep? and :persistent_term.put(__MODULE__, &1)))

  def collect, do: Enum.each(Process.list(), &:erlang.garbage_collect/1)

  @doc "Compiles a function here, and has the other node call it."
  def send_compiled(other, device) do
    compiled = ExCubecl.compile(&Workloads.affine/1, [Nx.template({3}, :s32)], device: device)
    :erpc.call(other, __MODULE__, :call_compiled, [compiled, device])
  end

  def call_compiled(compiled, device) do
    result = compiled.(tensor(device))
    {node(result.data.ref), Nx.to_flat_list(result)}
  end

  @doc "The nodes that answer, out of many requests."
  def answering_nodes(name),
    do: 1..60 |> Enum.map(&Workloads.ask(name, &1)) |> Enum.uniq() |> Enum.sort()

  @doc "Waits until this node knows of so many servings of the name."
  def await_servings(count) do
    members = fn ->
      Enum.flat_map(:pg.which_groups(Nx.Serving.PG), &:pg.get_members(Nx.Serving.PG, &1))
    end

    ExCubecl.Watch.eventually(fn -> length(members.()) == count end)
  end
end
