defmodule Bench.Kit do
  @moduledoc """
  Records the benchmarks that XLA has a counterpart of, for a machine with no BEAM: `make kit`.
  `peer/recorded.py` times them there.
  """

  alias Bench.Program

  @spec main([String.t()]) :: :ok
  def main([folder]) do
    xla = Program.xla()

    entries =
      for %Program{fun: fun, peers: [{^xla, name} | _]} = program when fun != nil <-
            Bench.programs() do
        templates = Enum.map(program.inputs, &Nx.template(&1.shape, &1.type))
        label = "#{name} #{Bench.Input.describe(program.inputs)}"
        file = String.replace(label, [", ", " "], "-") <> ".graph"
        :ok = ExCubecl.Recording.record(fun, templates, Path.join(folder, file))

        inputs =
          for input <- program.inputs,
              do: %{Map.from_struct(input) | shape: Tuple.to_list(input.shape)}

        %{name: name, label: label, file: file, inputs: inputs}
      end

    File.write!(Path.join(folder, "programs.json"), :json.encode(entries))
  end
end
