defmodule ExCubecl.Test.FailedRun do
  @moduledoc "Runs out of memory with a state, in a VM whose `:memory_limit` is under 400 MB."

  @doc "Gives the outcome of that run, and of the next."
  @spec twice(Path.t()) :: [ExCubecl.outcome(map())]
  def twice(path) do
    step = fn %{x: x} -> %{x: Nx.add(x, 1), y: Nx.broadcast(x, {100_000_000})} end
    :ok = ExCubecl.export(step, [%{x: Nx.template({}, :f32)}], path, state: "x")
    {:ok, program} = ExCubecl.load(path)
    {:ok, state} = ExCubecl.state(program)
    for _run <- 1..2, do: ExCubecl.run(program, %{}, state: state)
  end
end
