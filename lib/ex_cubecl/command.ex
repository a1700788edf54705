defmodule ExCubecl.Command do
  @moduledoc """
  The types of a command: one run of a named kernel or a pipeline, or a fence.

  The functions are in `ExCubecl`, from `ExCubecl.run_kernel/4` on.
  """

  import ExCubecl.Outcome

  alias ExCubecl.{Buffer, Native, Program}

  @typedoc "An id, which the garbage collector frees. The command runs whether or not it is kept."
  @type t :: reference()

  @type name :: String.t() | atom()

  @typedoc "Keys are atoms or strings. A value is a word, a number, or numbers in a list or tuple."
  @type params :: map() | keyword()

  @typep stage :: {name(), [Buffer.t()], Buffer.t(), [{name(), term()}]}

  @doc false
  @spec kernels() :: ExCubecl.outcome([String.t()])
  def kernels, do: of(fn -> {:ok, Native.kernel_names()} end)

  @doc false
  @spec run(name(), [Buffer.t()], Buffer.t(), params()) :: ExCubecl.outcome(t())
  def run(name, inputs, output, params), do: start_one(name, inputs, output, params, true)

  @doc false
  @spec submit(name(), [Buffer.t()], Buffer.t(), params()) :: ExCubecl.outcome(t())
  def submit(name, inputs, output, params), do: start_one(name, inputs, output, params, false)

  @doc false
  @spec fence(name()) :: ExCubecl.outcome(t())
  def fence(label) do
    of(fn ->
      unless is_binary(label) or is_atom(label), do: expected!("a label", label)
      {:ok, Native.command_fence()}
    end)
  end

  @doc false
  @spec poll(t()) :: ExCubecl.outcome(:pending | :running | :completed | :failed)
  def poll(id) do
    of(fn ->
      case Native.command_progress(id) do
        :ok -> {:ok, :completed}
        {:error, _message} -> {:ok, :failed}
        unfinished -> {:ok, unfinished}
      end
    end)
  end

  @doc false
  @spec wait(t()) :: ExCubecl.outcome()
  def wait(id) do
    of(fn ->
      finished = make_ref()
      if Native.command_watch(id, finished), do: receive(do: (^finished -> :ok))
      Native.command_progress(id)
    end)
  end

  @doc false
  @spec stage!(name(), [Buffer.t()], Buffer.t(), params()) :: stage()
  def stage!(name, inputs, output, params), do: {name, inputs, output, params!(params)}

  @doc false
  # Starts a stage or `{pipeline}`, and gives an id for each stage.
  @spec start!(stage() | {reference()}, boolean(), boolean()) :: ExCubecl.outcome([t()])
  def start!(job, finish?, compiled? \\ false) do
    case Native.job_start(job, finish?, compiled?) do
      {:uncompiled, device} ->
        Program.build(device, fn -> Native.job_compile(job) end)
        start!(job, finish?, true)

      {:wait, [id | _] = ids} ->
        outcome = wait(id)
        if outcome == :ok or not finish?, do: {:ok, ids}, else: outcome

      {_done, ids} ->
        {:ok, ids}
    end
  end

  defp start_one(name, inputs, output, params, finish?) do
    of(fn ->
      with {:ok, [id]} <- start!(stage!(name, inputs, output, params), finish?), do: {:ok, id}
    end)
  end

  defp params!(params) when params == %{}, do: []

  defp params!(params) when (is_map(params) and not is_struct(params)) or is_list(params) do
    Enum.map(params, fn
      {name, word} when is_atom(word) or is_binary(word) -> {name, word}
      {name, numbers} -> {name, flatten(numbers)}
      other -> expected!("a parameter's name and value", other)
    end)
  end

  defp params!(other), do: expected!("parameters as a map or keyword list", other)

  defp flatten(tuple) when is_tuple(tuple), do: flatten(Tuple.to_list(tuple))
  defp flatten(list) when is_list(list), do: Enum.flat_map(list, &flatten/1)
  defp flatten(number), do: [number]
end
