defmodule Bench.Programs.Compiling do
  @moduledoc "Our tracing and compiling beside XLA's compiling alone, on shapes that neither has seen."

  import Bench.Input
  import Nx.Defn

  alias Bench.{Call, Program}
  alias Bench.Programs.{Calls, Dense, Fused}

  @spec programs() :: [Program.t()]
  def programs do
    [
      program(:add, &Calls.add/2, &List.duplicate(normal({10 + &1}), 2)),
      program(:gelu, &Fused.gelu/1, &[normal({100 + &1, 1024})]),
      program(:layer_norm_gradient, &Fused.layer_norm_gradient/4, fn round ->
        [normal({100 + round, 768}), normal({768}), normal({768}), normal({100 + round, 768})]
      end),
      program(:attention, &Dense.attention/3, &List.duplicate(normal({12, 100 + &1, 64}), 3)),
      program(:chain_250_ops, &chain(&1, 50), &[normal({10 + &1, 64})]),
      # XLA takes too long over this one to be timed in every run.
      %{program(:chain_5000_ops, &chain(&1, 1000), &[normal({10 + &1, 64})]) | peers: []}
    ]
  end

  defp chain(x, steps), do: Enum.reduce(1..steps, x, &step(&2, scale: 1 + &1 / 1024))

  defnp step(x, opts) do
    Nx.tanh(x * opts[:scale] + Nx.reduce_max(x, axes: [-1], keep_axes: true)) / 2
  end

  defp program(name, fun, inputs) do
    %Program{class: :compiling, name: name, inputs: inputs, prepare: &Call.compiling(fun, &1)}
  end
end
