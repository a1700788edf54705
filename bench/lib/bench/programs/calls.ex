defmodule Bench.Programs.Calls do
  @moduledoc "Eager and jitted calls that are too small for anything but their overhead to count."

  import Bench.Input
  import Nx.Defn

  alias Bench.{Call, Program}

  @spec programs() :: [Program.t()]
  def programs do
    eager = [
      eager(:add, [normal({3}), normal({3})]),
      eager(:exp, [normal({100}, :f64)]),
      eager(:sum, [integers({8, 8}, 0..9)]),
      eager(:dot, [normal({4, 4}), normal({4, 4})])
    ]

    eager ++
      Program.jitted(:calls, __MODULE__,
        add: [normal({3}), normal({3})],
        affine: [normal({1, 16}), weights({16, 8}), normal({8})]
      )
  end

  defn add(a, b), do: a + b
  defn affine(x, kernel, bias), do: Nx.tanh(Nx.dot(x, kernel) + bias)

  defp eager(op, inputs) do
    fun = Function.capture(Nx, op, length(inputs))

    %Program{class: :calls, name: :"eager_#{op}", inputs: inputs, prepare: &Call.direct(fun, &1)}
  end
end
