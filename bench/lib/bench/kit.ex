defmodule Bench.Kit do
  @moduledoc """
  Records the benchmarks that are timed beside XLA, for a machine with no BEAM: `make kit`.
  `peer/recorded.py` times them there.
  """

  alias Bench.{Graph, Input, Program}

  @spec main([String.t()]) :: :ok
  def main([folder]) do
    entries =
      for %Program{fun: fun, peers: [{_label, :xla}]} = program when fun != nil <-
            Bench.programs() do
        templates = Enum.map(program.inputs, &Nx.template(&1.shape, &1.type))
        label = "#{program.name} #{Input.describe(program.inputs)}"
        file = String.replace("#{program.class} #{label}", [", ", " "], "-") <> ".graph"
        :ok = ExCubecl.Recording.record(fun, templates, Path.join(folder, file))

        inputs = Enum.map(program.inputs, &Input.to_json/1)
        graph = Graph.record(fun, templates)
        %{class: program.class, label: label, file: file, inputs: inputs, graph: graph}
      end

    File.write!(Path.join(folder, "programs.json"), :json.encode(entries))
  end
end
