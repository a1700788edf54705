defmodule ExCubecl.Program do
  @moduledoc """
  A compiled function, ready to run on one device of this node, from any number of processes.

  A run comes back to the calling process for each callback, and about every 10 ms, so that it holds
  no lock across user code and ends when the process does.
  """

  alias ExCubecl.{Device, Error, Explanation, Format, Native, Outcome}
  alias ExCubecl.{Pressure, Profile, Storage, Telemetry}

  @derive {Inspect, only: [:device]}
  @enforce_keys [:ref, :device, :bytes, :result_bytes]
  defstruct @enforce_keys ++ [entries: []]

  @type t :: %__MODULE__{
          ref: reference(),
          device: Device.t(),
          bytes: non_neg_integer(),
          result_bytes: non_neg_integer(),
          entries: [map()]
        }

  @typedoc "A tensor's stored elements. A donated reference is deallocated by the call."
  @type argument :: reference() | binary() | {:donate, reference()}

  @typedoc "Gets a callback's number and inputs, and gives its results."
  @type callback :: (non_neg_integer(), [reference()] -> [argument()]) | nil

  @typedoc "A complex tensor is stored as pairs of its `:dtype`."
  @type tensor_type :: %{
          name: String.t(),
          state: boolean(),
          dtype: atom(),
          complex: boolean(),
          shape: [non_neg_integer()]
        }

  @typedoc "What the option `:precision` comes to."
  @type precision :: :exact | :bf16 | :int8

  @doc false
  @spec precision(keyword()) :: precision()
  def precision(opts) do
    case Keyword.get(opts, :precision, :default) do
      exact when exact in [:default, :high, :highest] ->
        :exact

      coarse when coarse in [:bf16, :int8] ->
        coarse

      other ->
        Outcome.expected!(":precision to be :default, :high, :highest, :bf16 or :int8", other)
    end
  end

  @doc false
  @spec compile(term(), Device.t(), boolean() | :eager, precision()) :: t()
  def compile(trace, device, optimize?, precision \\ :exact) do
    build(device, fn -> Native.program_compile(trace, device, optimize?, precision) end)
  rescue
    error in Error ->
      reraise Error.within(error, "cannot compile for #{Format.device(device)}"), __STACKTRACE__
  end

  @doc false
  @spec build(Device.t(), (-> map())) :: t()
  def build(device, compile) do
    started = System.monotonic_time()
    built = compile.()
    measurements = %{duration: System.monotonic_time() - started, kernels: built.kernels}
    Telemetry.emit(:compile, measurements, %{device: device, cached: built.cached})
    unless built.cached, do: Telemetry.emit(:cache_miss, measurements, %{device: device})

    for {kind, reason} <- built.fallbacks do
      Telemetry.emit(:fallback, %{count: 1}, %{device: device, kind: kind, reason: reason})
    end

    Pressure.expect(built.bytes)

    %__MODULE__{
      ref: built.ref,
      device: device,
      bytes: built.bytes,
      result_bytes: built.result_bytes,
      entries: Map.get(built, :entries, [])
    }
  end

  @doc "The tensors that it takes and gives."
  @spec signature(t()) :: %{inputs: [tensor_type()], outputs: [tensor_type()]}
  def signature(%__MODULE__{ref: ref}), do: Native.program_signature(ref)

  @doc false
  @spec run(t(), [argument()], callback()) :: [reference()]
  def run(%__MODULE__{} = program, arguments, callback \\ nil) do
    started = System.monotonic_time()
    results = execute(program, arguments, callback, false)

    Telemetry.emit(:run, %{duration: System.monotonic_time() - started}, %{device: program.device})

    results
  end

  @doc "What the compiler made of it."
  @spec explain(t()) :: Explanation.t()
  def explain(%__MODULE__{ref: ref}), do: Native.program_explain(ref)

  @doc "Runs it, and times each kernel."
  @spec profile(t(), [argument()], callback()) :: Profile.t()
  def profile(%__MODULE__{} = program, arguments, callback \\ nil) do
    {:profile, timings} = execute(program, arguments, callback, true)
    Profile.new(explain(program), timings)
  end

  defp execute(program, arguments, callback, profile?) do
    Pressure.expect(program.result_bytes)

    status =
      with :remote <- Native.run_start(program.ref, arguments, profile?) do
        Native.run_start(program.ref, localize(arguments), profile?)
      end

    continue(status, callback)
  end

  defp continue({:paused, run}, callback), do: continue(Native.run_resume(run), callback)

  defp continue({:callback, run, id, inputs, bytes}, callback) do
    Pressure.expect(bytes)
    continue(answer(run, callback, id, inputs), callback)
  end

  defp continue({:waiting, tag}, callback) do
    receive do
      {^tag, %Error{} = error} -> raise error
      {^tag, status} -> continue(status, callback)
    end
  end

  defp continue(outcome, _callback), do: outcome

  defp answer(run, callback, id, inputs) do
    unless callback, do: raise(Error, "the program has callbacks, but was given none to call")
    Native.run_answer(run, localize(callback.(id, inputs)))
  catch
    kind, reason ->
      # Frees the run's memory now, rather than at some later collection.
      Native.run_abandon(run)
      :erlang.raise(kind, reason, __STACKTRACE__)
  end

  defp localize(arguments) do
    Enum.map(arguments, fn
      {:donate, storage} when node(storage) != node() -> Storage.to_binary(storage)
      storage when is_reference(storage) and node(storage) != node() -> Storage.to_binary(storage)
      local -> local
    end)
  end
end
