defmodule ExCubecl.Profile.Recorder do
  @moduledoc false
  # Gathers the timings of runs, round by round. A round is one run of a program or of a block of code.
  #
  # While a block runs, the native side times every run, and each caller reports to the block's
  # process, which ends with the block or with whoever began it.

  use GenServer

  alias ExCubecl.{Native, Outcome, Profile, Program}

  @typedoc "A step with its calls and nanoseconds, and a step with its start and nanoseconds."
  @type timings :: %{
          totals: [{non_neg_integer(), pos_integer(), non_neg_integer()}],
          events: [{non_neg_integer(), non_neg_integer(), non_neg_integer()}]
        }

  @typedoc "Programs and events are known by the program's reference. The newest event is first."
  @type round :: %{
          started: integer(),
          elapsed: non_neg_integer(),
          programs: %{reference() => %{program: Program.t(), runs: pos_integer(), totals: map()}},
          order: [reference()],
          events: [{reference(), non_neg_integer(), non_neg_integer(), non_neg_integer()}],
          room: non_neg_integer()
        }

  # The first run pays for fresh memory, and the median of five leaves out that and one more slow run.
  @default_runs 5
  @patience_ms 10_000
  @max_events 100_000

  @spec registry() :: {module(), keyword()}
  def registry, do: {Registry, keys: :duplicate, name: __MODULE__}

  @doc "`run` runs the program once. With no count, a slow program gets fewer runs."
  @spec program(Program.t(), pos_integer() | nil, (-> timings())) :: Profile.t()
  def program(program, runs, run) do
    deadline = System.monotonic_time(:millisecond) + @patience_ms

    Stream.repeatedly(fn ->
      round = start()
      timings = run.()
      round |> finish() |> add(program, timings, round.started)
    end)
    |> Stream.take(runs!(runs || @default_runs))
    |> Enum.reduce_while([], fn round, rounds ->
      goes_on? = runs != nil or System.monotonic_time(:millisecond) < deadline
      {if(goes_on?, do: :cont, else: :halt), [round | rounds]}
    end)
    |> Profile.new(nil)
  end

  @spec block((-> term()), keyword()) :: Profile.t()
  def block(fun, opts) do
    unless is_function(fun, 0), do: Outcome.expected!("a function of no arguments", fun)
    [runs: runs] = Keyword.validate!(Outcome.options!(opts), runs: 1)
    {rounds, result} = Enum.map_reduce(1..runs!(runs), nil, fn _run, _last -> watch(fun) end)
    Profile.new(rounds, result)
  end

  @doc "Tells every block under way of a run that began at this monotonic time."
  @spec report(Program.t(), timings(), integer()) :: :ok
  def report(program, timings, started) do
    for {recorder, nil} <- Registry.lookup(__MODULE__, :blocks) do
      try do
        GenServer.call(recorder, {:add, program, timings, started}, :infinity)
      catch
        :exit, _ended_meanwhile -> :ok
      end
    end

    :ok
  end

  @impl true
  def init(caller) do
    Process.monitor(caller)
    {:ok, _owner} = Registry.register(__MODULE__, :blocks, nil)
    # Runs are timed for as long as this process has it.
    Process.put(:watch, Native.profile_everything())
    {:ok, start()}
  end

  @impl true
  def handle_call({:add, program, timings, started}, _from, round),
    do: {:reply, :ok, add(round, program, timings, started)}

  def handle_call(:finish, _from, round), do: {:reply, finish(round), round}

  @impl true
  def handle_info({:DOWN, _monitor, :process, _caller, _reason}, round),
    do: {:stop, :normal, round}

  defp runs!(runs) when is_integer(runs) and runs > 0, do: runs
  defp runs!(other), do: Outcome.expected!(":runs to be a positive integer", other)

  defp watch(fun) do
    {:ok, recorder} = GenServer.start(__MODULE__, self())

    try do
      result = fun.()
      {GenServer.call(recorder, :finish, :infinity), result}
    after
      GenServer.stop(recorder)
    end
  end

  defp start do
    now = System.monotonic_time()
    %{started: now, elapsed: 0, programs: %{}, order: [], events: [], room: @max_events}
  end

  defp finish(round), do: %{round | elapsed: since_start(round, System.monotonic_time())}

  defp since_start(round, time),
    do: max(System.convert_time_unit(time - round.started, :native, :nanosecond), 0)

  defp add(round, %Program{ref: ref} = program, timings, started) do
    known = round.programs[ref] || %{program: program, runs: 0, totals: %{}}

    totals =
      for {step, calls, time} <- timings.totals, reduce: known.totals do
        totals -> Map.update(totals, step, {calls, time}, fn {c, t} -> {c + calls, t + time} end)
      end

    {offset, kept} = {since_start(round, started), Enum.take(timings.events, round.room)}
    events = for {step, start, time} <- kept, do: {ref, step, offset + start, time}

    %{
      round
      | programs: Map.put(round.programs, ref, %{known | runs: known.runs + 1, totals: totals}),
        order: if(known.runs == 0, do: [ref | round.order], else: round.order),
        events: Enum.reverse(events, round.events),
        room: round.room - length(kept)
    }
  end
end
