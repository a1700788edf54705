defmodule ExCubecl.Cache.Reloads do
  @moduledoc false
  # Tells a process when a module is loaded again, through a trace session that leaves other tracing alone.
  #
  # Trace messages are asynchronous, so a reload is reported when it is being prepared, well before the
  # new code can run, and counts as under way until that code is in. Loading a module for the first time
  # changes nothing that was traced, and is not reported.

  @enforce_keys [:session, :seen]
  defstruct [:session, :seen, pending: %{}]

  @typedoc "`:pending` has the checksum of each module's new code, and how long to wait for it."
  @type t :: %__MODULE__{
          session: term(),
          seen: MapSet.t(module()),
          pending: %{module() => {binary() | :undefined, integer()}}
        }

  # A prepared module may never be loaded. If it is after this long, it is reported again then.
  @patience_ms 2000

  @doc "Starts sending messages for `handle/2` to the calling process, until the result is dropped."
  @spec watch() :: t()
  def watch do
    session = :trace.session_create(__MODULE__, self(), [])
    :trace.function(session, {:erlang, :prepare_loading, 2}, true, [:meta])

    :trace.function(session, {:erlang, :finish_loading, 1}, [{:_, [], [{:return_trace}]}], [:meta])

    %__MODULE__{session: session, seen: MapSet.new(:erlang.loaded())}
  end

  @doc "Whether the message makes earlier traces stale, and the new state."
  @spec handle(term(), t()) :: {boolean(), t()}
  def handle({:trace_ts, _pid, :call, {:erlang, :prepare_loading, [module, code]}, _time}, state)
      when is_atom(module) and is_binary(code) do
    if module in state.seen do
      {true, put_in(state.pending[module], {checksum(code), now() + @patience_ms})}
    else
      {false, %{state | seen: MapSet.put(state.seen, module)}}
    end
  end

  def handle({:trace_ts, _pid, :return_from, _function, _result, _time}, state) do
    pending =
      Map.reject(state.pending, fn {module, {checksum, _}} -> loaded?(module, checksum) end)

    {map_size(pending) < map_size(state.pending), %{state | pending: pending}}
  end

  def handle(_message, state), do: {false, state}

  @spec under_way?(t()) :: boolean()
  def under_way?(state),
    do: Enum.any?(state.pending, fn {_, {_, deadline}} -> deadline > now() end)

  defp checksum(code) do
    :code.module_md5(code)
  rescue
    ErlangError -> :undefined
  end

  defp loaded?(module, checksum) do
    :erlang.get_module_info(module, :md5) == checksum
  rescue
    ArgumentError -> false
  end

  defp now, do: System.monotonic_time(:millisecond)
end
