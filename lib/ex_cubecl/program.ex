defmodule ExCubecl.Program do
  @moduledoc """
  A compiled function, ready to run on one device of this node, from any number of processes.

  A run comes back to the calling process for each callback, and about every 10 ms, so that it holds
  no lock across user code and ends when the process does.
  """

  alias ExCubecl.{Device, Error, Explanation, Format, Native, Outcome}
  alias ExCubecl.{Pressure, Profile, Storage, Telemetry}
  alias ExCubecl.Profile.Recorder

  @derive {Inspect, only: [:device]}
  @enforce_keys [:ref, :device, :bytes, :result_bytes]
  defstruct @enforce_keys ++ [:function, :source, entries: []]

  @typedoc "`:function` names what it was compiled from. `:source` is private."
  @type t :: %__MODULE__{
          ref: reference(),
          device: Device.t(),
          bytes: non_neg_integer(),
          result_bytes: non_neg_integer(),
          function: String.t() | nil,
          source: binary() | nil,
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

  @typedoc "What a compile is of, and why it is needed. See `ExCubecl.Telemetry`."
  @type about :: %{function: String.t() | nil, changes: [String.t()]}

  @unnamed %{function: nil, changes: []}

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
  @spec compile(term(), Device.t(), boolean() | :eager, precision(), about()) :: t()
  def compile(trace, device, optimize?, precision \\ :exact, about \\ @unnamed) do
    build(device, fn -> Native.program_compile(trace, device, optimize?, precision) end, about)
  rescue
    error in Error ->
      reraise Error.within(error, "cannot compile for #{Format.device(device)}"), __STACKTRACE__
  end

  @doc false
  @spec build(Device.t(), (-> map()), about()) :: t()
  def build(device, compile, about \\ @unnamed) do
    started = System.monotonic_time()
    built = compile.()
    measurements = %{duration: System.monotonic_time() - started, kernels: built.kernels}
    metadata = Map.put(about, :device, device)
    Telemetry.emit(:compile, measurements, Map.put(metadata, :cached, built.cached))
    unless built.cached, do: Telemetry.emit(:cache_miss, measurements, metadata)

    for {kind, reason} <- built.fallbacks do
      fallback = %{function: about.function, device: device, kind: kind, reason: reason}
      Telemetry.emit(:fallback, %{count: 1}, fallback)
    end

    Pressure.expect(built.bytes)

    %__MODULE__{
      ref: built.ref,
      device: device,
      bytes: built.bytes,
      result_bytes: built.result_bytes,
      function: about.function,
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

    results =
      with {:profile, results, timings} <- execute(program, arguments, callback, false) do
        Recorder.report(program, timings, started)
        results
      end

    metadata = %{function: program.function, device: program.device}
    Telemetry.emit(:run, %{duration: System.monotonic_time() - started}, metadata)
    results
  end

  @doc "What the compiler made of it."
  @spec explain(t()) :: Explanation.t()
  def explain(%__MODULE__{ref: ref, source: nil}), do: Native.program_explain(ref, nil)

  def explain(%__MODULE__{ref: ref, source: source}) do
    %{trace: trace, inputs: inputs, layers: layers} = :erlang.binary_to_term(source)
    Native.program_explain(ref, {trace, inputs, layers})
  end

  @doc false
  # An exported file has no graph to explain, but still has kernels.
  @spec kernels(t()) :: [Explanation.kernel()]
  def kernels(%__MODULE__{ref: ref, source: nil}), do: Native.program_launches(ref)
  def kernels(program), do: explain(program).kernels

  @doc "Times each kernel. Takes the option `:runs` of `ExCubecl.profile/3`."
  @spec profile(t(), [argument()], callback(), keyword()) :: Profile.t()
  def profile(%__MODULE__{} = program, arguments, callback \\ nil, opts \\ []) do
    Recorder.program(program, opts[:runs], fn ->
      {:profile, _results, timings} = execute(program, arguments, callback, true)
      timings
    end)
  end

  defp execute(program, arguments, callback, profile?) do
    Pressure.expect(program.result_bytes)

    status =
      with :remote <- Native.run_start(program.ref, arguments, profile?),
           :remote <- Native.run_start(program.ref, localize(arguments), profile?) do
        # Then it is one of this node's whose data is gone, and which raises when it is looked at.
        Enum.each(arguments, &look_at/1)
      end

    continue(status, callback)
  end

  defp look_at({:donate, storage}), do: look_at(storage)
  defp look_at(storage), do: is_reference(storage) and Storage.info(storage)

  defp continue({:paused, run}, callback), do: continue(Native.run_resume(run), callback)

  defp continue({:callback, run, id, inputs, bytes}, callback) do
    Pressure.expect(bytes)
    continue(answer(run, callback, id, inputs), callback)
  end

  defp continue({:waiting, _tag} = waiting, callback),
    do: continue(Native.await(waiting), callback)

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
