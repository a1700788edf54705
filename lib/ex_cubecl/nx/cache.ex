defmodule ExCubecl.Cache do
  @moduledoc false
  # The first level of caching: from a closure or an eager op, with its argument types, to a program.
  #
  # A hit is one ETS lookup. A miss claims its key from the table's owner, so that of many callers one
  # builds and the rest wait. The oldest entries go first when there are too many or they weigh too much.
  # `Functions` holds what user code was traced for, and is emptied when code is reloaded; `Ops` is not.

  use GenServer

  alias ExCubecl.Cache.Reloads

  @type name :: __MODULE__.Functions | __MODULE__.Ops

  @names [__MODULE__.Functions, __MODULE__.Ops]

  # Room for the functions and shapes of several large models, in each of the two caches.
  @max_entries 2048
  @max_bytes 128 * 1024 * 1024

  # Hashing a key of this many bytes takes about a microsecond.
  @max_plain_key 2048
  @max_recent 4

  @spec children() :: [Supervisor.child_spec()]
  def children do
    :persistent_term.put(__MODULE__, :counters.new(1, [:write_concurrency]))

    for name <- @names do
      %{id: name, start: {GenServer, :start_link, [__MODULE__, name, [name: name]]}}
    end
  end

  @doc """
  The value for `key`. On a miss, `build` gives it and the native bytes that it keeps alive, and may add
  what this caller is to get in its place.
  """
  @spec fetch(name(), term(), (-> {value, bytes} | {value, bytes, own})) :: value | own
        when value: term(), bytes: non_neg_integer(), own: term()
  def fetch(name, key, build) do
    case lookup(name, key) do
      nil -> miss(name, key, build)
      :stopped -> elem(built(build.()), 2)
      value -> hit(value)
    end
  end

  @doc "The value for `key` if there is one, without counting a hit."
  @spec peek(name(), term()) :: term() | nil
  def peek(name, key), do: with(:stopped <- lookup(name, key), do: nil)

  @doc """
  A key for a closure that is quick to look up, and keeps nothing that it captured alive.

  A large closure becomes its digest. The process remembers its last few of those, and comparing a term
  with itself takes no time whatever its size.
  """
  @spec identify(function()) :: function() | binary()
  def identify(closure) do
    case :erlang.fun_info(closure, :env) do
      {:env, []} -> closure
      {:env, _captured} -> recall(Process.get(__MODULE__, []), closure) || serialize(closure)
    end
  end

  @spec info(name()) :: %{entries: non_neg_integer(), bytes: non_neg_integer()}
  def info(name), do: GenServer.call(name, :info)

  @doc "Adds both caches to the native figures."
  @spec add_stats(map()) :: ExCubecl.stats()
  def add_stats(stats) do
    if Process.whereis(hd(@names)) do
      hits = :counters.get(:persistent_term.get(__MODULE__), 1)
      [functions, ops] = Enum.map(@names, &info/1)
      stats = update_in(stats.cache.hits, &(&1 + hits))
      Map.put(stats, :traces, Map.merge(functions, ops, fn _figure, a, b -> a + b end))
    else
      stats
    end
  end

  @spec clear(name()) :: :ok
  def clear(name), do: GenServer.call(name, :clear)

  defp recall([{term, digest} | _rest], term), do: digest
  defp recall([_other | rest], term), do: recall(rest, term)
  defp recall([], _term), do: nil

  defp serialize(closure) do
    with large when byte_size(large) > @max_plain_key <- :erlang.term_to_binary(closure) do
      digest = :crypto.hash(:sha256, large)
      recent = [{closure, digest} | Process.get(__MODULE__, [])]
      Process.put(__MODULE__, Enum.take(recent, @max_recent))
      digest
    end
  end

  defp hit(value) do
    :counters.add(:persistent_term.get(__MODULE__), 1, 1)
    value
  end

  defp lookup(name, key) do
    :ets.lookup_element(name, key, 2, nil)
  rescue
    # The application has not started, as while a project that calls `defn` compiles.
    ArgumentError -> :stopped
  end

  defp miss(name, key, build) do
    case GenServer.call(name, {:claim, key}, :infinity) do
      :build -> build_claimed(name, key, build)
      :retry -> fetch(name, key, build)
    end
  end

  defp build_claimed(name, key, build) do
    {value, bytes, own} = built(build.())
    bytes = bytes + :erlang.external_size({key, value})
    GenServer.call(name, {:put, key, value, bytes}, :infinity)
    own
  catch
    kind, reason ->
      GenServer.cast(name, {:release, key})
      :erlang.raise(kind, reason, __STACKTRACE__)
  end

  defp built({value, bytes}), do: {value, bytes, value}
  defp built({_value, _bytes, _own} = built), do: built

  @impl true
  def init(name) do
    # A reload must be seen before whoever caused it can look anything up.
    Process.flag(:priority, :high)
    :ets.new(name, [:named_table, read_concurrency: true])
    reloads = if name == __MODULE__.Functions, do: Reloads.watch()
    {:ok, %{table: name, order: :queue.new(), bytes: 0, claims: %{}, reloads: reloads}}
  end

  @impl true
  def handle_call({:claim, key}, {pid, _tag} = from, state) do
    case {:ets.member(state.table, key), state.claims} do
      {true, _claims} ->
        {:reply, :retry, state}

      {false, %{^key => claim}} ->
        {:noreply, put_in(state.claims[key], %{claim | waiting: [from | claim.waiting]})}

      {false, _claims} ->
        keep? = state.reloads == nil or not Reloads.under_way?(state.reloads)
        claim = %{monitor: Process.monitor(pid), waiting: [], keep?: keep?}
        {:reply, :build, put_in(state.claims[key], claim)}
    end
  end

  def handle_call({:put, key, value, bytes}, _from, state) do
    state = if state.claims[key][:keep?], do: insert(state, key, value, bytes), else: state
    {:reply, :ok, release(state, key), {:continue, {:collect, bytes}}}
  end

  def handle_call(:info, _from, state),
    do: {:reply, %{entries: :ets.info(state.table, :size), bytes: state.bytes}, state}

  def handle_call(:clear, _from, state), do: {:reply, :ok, empty(state), :hibernate}

  @impl true
  def handle_cast({:release, key}, state), do: {:noreply, release(state, key)}

  # A value passes through this heap, where it would outlive its entry.
  @impl true
  def handle_continue({:collect, bytes}, state) do
    if bytes > div(@max_bytes, @max_entries), do: :erlang.garbage_collect()
    {:noreply, state}
  end

  @impl true
  def handle_info({:DOWN, monitor, :process, _pid, _reason}, state) do
    abandoned = for {key, %{monitor: ^monitor}} <- state.claims, do: key
    {:noreply, Enum.reduce(abandoned, state, &release(&2, &1))}
  end

  def handle_info(message, %{reloads: %Reloads{}} = state) do
    {stale?, reloads} = Reloads.handle(message, state.reloads)
    state = %{state | reloads: reloads}
    {:noreply, if(stale?, do: empty(state), else: state)}
  end

  def handle_info(_message, state), do: {:noreply, state}

  defp insert(state, key, value, bytes) do
    state = make_room(state, bytes)
    :ets.insert(state.table, {key, value})
    %{state | order: :queue.in({key, bytes}, state.order), bytes: state.bytes + bytes}
  end

  # An entry over the limit by itself is kept alone, or every call would trace it again.
  defp make_room(state, needed) do
    full? = state.bytes + needed > @max_bytes or :ets.info(state.table, :size) >= @max_entries

    case full? && :queue.out(state.order) do
      {{:value, {key, bytes}}, order} ->
        :ets.delete(state.table, key)
        make_room(%{state | order: order, bytes: state.bytes - bytes}, needed)

      _room_or_empty ->
        state
    end
  end

  defp release(state, key) do
    {claim, claims} = Map.pop(state.claims, key)

    if claim do
      Process.demonitor(claim.monitor, [:flush])
      Enum.each(claim.waiting, &GenServer.reply(&1, :retry))
    end

    %{state | claims: claims}
  end

  # What is being built may have been traced from old code, so it is not kept either.
  defp empty(state) do
    :ets.delete_all_objects(state.table)
    claims = Map.new(state.claims, fn {key, claim} -> {key, %{claim | keep?: false}} end)
    %{state | order: :queue.new(), bytes: 0, claims: claims}
  end
end
