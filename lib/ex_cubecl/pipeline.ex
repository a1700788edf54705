defmodule ExCubecl.Pipeline do
  @moduledoc """
  The type of a pipeline: named kernels on fixed buffers, which compile as one fused graph.

  The functions are in `ExCubecl`, from `ExCubecl.pipeline/0` on.
  """

  import ExCubecl.Outcome

  alias ExCubecl.{Buffer, Command, Explanation, Native}

  @typedoc "The garbage collector frees it."
  @type t :: reference()

  @doc false
  @spec new() :: ExCubecl.outcome(t())
  def new, do: of(fn -> {:ok, Native.pipeline_new()} end)

  @doc false
  @spec add(t(), Command.name(), [Buffer.t()], Buffer.t(), Command.params()) :: ExCubecl.outcome()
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
    do: of(fn -> {:ok, Native.program_explain(Native.job_compile({pipeline}).ref)} end)

  @doc false
  @spec free(t()) :: ExCubecl.outcome()
  def free(pipeline), do: of(fn -> Native.pipeline_free(pipeline) end)
end
