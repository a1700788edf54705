defmodule ExCubecl.Pipeline do
  @moduledoc """
  The type of a pipeline: named kernels and loaded programs on fixed buffers. Neighbouring kernels
  compile as one fused graph.

  The functions are in `ExCubecl`, from `ExCubecl.pipeline/0` on.
  """

  import ExCubecl.Outcome

  alias ExCubecl.{Buffer, Command, Explanation, Export, Native, Program}

  @typedoc "The garbage collector frees it."
  @type t :: reference()

  @typedoc "A stage's inputs or outputs: in order, or for a program also by name."
  @type buffers :: Buffer.t() | [Buffer.t() | nil] | %{Export.name() => Buffer.t()}

  @doc false
  @spec new() :: ExCubecl.outcome(t())
  def new, do: of(fn -> {:ok, Native.pipeline_new()} end)

  @doc false
  @spec add(t(), Command.name() | Program.t(), buffers(), buffers(), Command.params()) ::
          ExCubecl.outcome()
  def add(pipeline, %Program{} = program, inputs, outputs, params) do
    of(fn ->
      opts = if is_map(params), do: Map.to_list(params), else: params
      opts = Keyword.validate!(options!(opts), entry: nil)
      %Program{ref: ref, entries: [entry]} = Export.entry!(program, opts[:entry])
      inputs = in_order!(inputs, entry.inputs, "input")

      with {_nil, port} <- inputs |> Enum.zip(entry.inputs) |> List.keyfind(nil, 0) do
        raise ArgumentError, "the input #{inspect(port.name)} is missing"
      end

      Native.pipeline_add(pipeline, {ref, inputs, in_order!(outputs, entry.outputs, "output")})
    end)
  end

  def add(pipeline, name, inputs, output, params) do
    of(fn -> Native.pipeline_add(pipeline, Command.stage!(name, inputs, output, params)) end)
  end

  @doc false
  @spec run(t()) :: ExCubecl.outcome([Command.t()])
  def run(pipeline), do: of(fn -> Command.start!({pipeline}, true) end)

  @doc false
  @spec submit(t()) :: ExCubecl.outcome([Command.t()])
  def submit(pipeline), do: of(fn -> Command.start!({pipeline}, false) end)

  @doc false
  @spec explain(t()) :: ExCubecl.outcome(Explanation.t())
  def explain(pipeline),
    do: of(fn -> {:ok, Native.program_explain(Native.job_compile({pipeline}).ref, nil)} end)

  @doc false
  @spec free(t()) :: ExCubecl.outcome()
  def free(pipeline), do: of(fn -> Native.pipeline_free(pipeline) end)

  defp in_order!(buffers, ports, role) when is_map(buffers) and not is_struct(buffers) do
    names = Enum.map(ports, & &1.name)
    buffers = Map.new(buffers, fn {name, buffer} -> {Export.name!(name), buffer} end)

    with [unknown | _] <- Map.keys(buffers) -- names do
      raise ArgumentError,
            "there is no #{role} #{inspect(unknown)}: expected one of #{Enum.join(names, ", ")}"
    end

    Enum.map(names, &buffers[&1])
  end

  defp in_order!(buffer, _ports, _role) when is_reference(buffer), do: [buffer]
  defp in_order!(buffers, _ports, _role) when is_list(buffers), do: buffers

  defp in_order!(other, _ports, role),
    do: expected!("#{role}s as a list or map of buffers", other)
end
