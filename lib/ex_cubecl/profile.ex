defmodule ExCubecl.Profile do
  @moduledoc """
  Where the time went, from `ExCubecl.profile/3` or `ExCubecl.profile_block/2`.

  Inspecting one shows the slowest groups of like kernels, and `to_string/1` shows them all. With Kino,
  Livebook shows a chart and a table. [Finding what is slow](profiling.md) says how to read them.

  | Field | Holds |
  |---|---|
  | `:elapsed`, `:nanoseconds` | The time of a whole run, and the sum of its kernels' times |
  | `:runs` | How many runs each time is the median of |
  | `:functions` | Each function that ran, with how often and its kernels' time |
  | `:groups` | One `t:group/0` for each set of like kernels, slowest first |
  | `:kernels` | One `t:kernel/0` for each launch in each program, in order |
  | `:events` | The step, start and duration of one run's first 100,000 launches |
  | `:result` | What a block gave the last time |

  Times are in nanoseconds. A profiled run waits for a GPU after each kernel, so there it is slower than
  a plain one.
  """

  alias ExCubecl.{Device, Explanation, Format, Program}
  alias ExCubecl.Profile.{Chart, Groups, Recorder, Report}

  @enforce_keys [:elapsed, :nanoseconds, :runs, :functions, :groups, :kernels, :events, :result]
  defstruct @enforce_keys

  @typedoc """
  A `t:ExCubecl.Explanation.kernel/0`, with its `:function`, its `:calls` in one run and their
  `:nanoseconds` in all. Each program's steps are numbered on from the last one's.

  A loop's small kernels run as scalar code, and have no calls. Their time is that of one more entry, of
  the kind `"loop"`.
  """
  @type kernel :: map()

  @typedoc """
  Kernels of one kind, on the same shapes. `:reads` has the weight, or main argument, of each. A rate is `nil`
  where there is no such work.
  """
  @type group :: %{
          kind: String.t(),
          device: Device.t(),
          shapes: String.t(),
          ops: [String.t()],
          layers: [String.t()],
          reads: [String.t()],
          kernels: pos_integer(),
          calls: pos_integer(),
          nanoseconds: non_neg_integer(),
          gflops: float() | nil,
          gigabytes_per_second: float() | nil
        }

  @type t :: %__MODULE__{
          elapsed: non_neg_integer(),
          nanoseconds: non_neg_integer(),
          runs: pos_integer(),
          functions: [%{function: String.t(), runs: pos_integer(), nanoseconds: integer()}],
          groups: [group()],
          kernels: [kernel()],
          events: [{non_neg_integer(), non_neg_integer(), non_neg_integer()}],
          result: term()
        }

  @doc false
  @spec new([Recorder.round(), ...], term()) :: t()
  def new(rounds, result) do
    middle = median(rounds, & &1.elapsed)
    # A run that compiled other programs has no times to compare.
    rounds = Enum.filter(rounds, &(Enum.sort(&1.order) == Enum.sort(middle.order)))
    refs = Enum.reverse(middle.order)
    {programs, _steps} = Enum.map_reduce(refs, 0, &timed(&1, rounds, &2))
    kernels = Enum.flat_map(programs, & &1.kernels)
    firsts = Map.new(Enum.zip_with(refs, programs, &{&1, &2.first_step}))

    %__MODULE__{
      elapsed: middle.elapsed,
      nanoseconds: total(kernels),
      runs: length(rounds),
      functions: functions(programs),
      groups: Groups.of(kernels),
      kernels: kernels,
      events:
        for({ref, step, at, time} <- middle.events, do: {firsts[ref] + step, at, time})
        |> List.keysort(1),
      result: result
    }
  end

  @doc "The slowest groups as a bar chart, in SVG."
  @spec to_svg(t()) :: String.t()
  def to_svg(%__MODULE__{} = profile), do: Chart.svg(profile)

  @doc "Writes the launches in the Trace Event format, which Perfetto opens, with tracks for each device."
  @spec write_trace(t(), Path.t()) :: :ok
  def write_trace(%__MODULE__{kernels: kernels, events: events}, path) do
    by_step =
      for {kernel, index} <- Enum.with_index(kernels), into: %{} do
        details = Map.take(kernel, [:function, :shapes, :layers, :reads, :bytes, :boundary])
        name = "#{Explanation.title(kernel, index)}: #{Format.tally(kernel.ops)}"
        {kernel.step, {kernel.device, %{ph: "X", pid: 1, name: name, args: details}}}
      end

    {slices, tracks} =
      Enum.map_reduce(events, [], fn {step, start, duration}, tracks ->
        {device, slice} = by_step[step]
        {track, tracks} = free_track(tracks, device, start, start + duration)
        {Map.merge(slice, %{tid: track + 2, ts: start / 1000, dur: duration / 1000}), tracks}
      end)

    names =
      for {{device, _busy_until}, tid} <- Enum.with_index(tracks, 2) do
        name = "#{Format.device(device)} kernels"
        %{ph: "M", pid: 1, tid: tid, name: "thread_name", args: %{name: name}}
      end

    process = %{ph: "M", pid: 1, name: "process_name", args: %{name: "ExCubecl"}}
    File.write!(path, :json.encode(%{traceEvents: [process | names] ++ slices}))
  end

  # Launches of different processes overlap, which those of one track may not.
  defp free_track(tracks, device, from, to) do
    case Enum.find_index(tracks, fn {its, busy_until} -> its == device and busy_until <= from end) do
      nil -> {length(tracks), tracks ++ [{device, to}]}
      track -> {track, List.replace_at(tracks, track, {device, to})}
    end
  end

  defp timed(ref, rounds, first_step) do
    records = for round <- rounds, do: round.programs[ref]
    %{program: program, runs: runs} = median(records, & &1.runs)
    {function, launches} = {name(program), Program.kernels(program)}

    time = fn kernel ->
      times = for record <- records, do: Map.get(record.totals, kernel.step, {0, 0})
      {calls, nanoseconds} = median(times, &elem(&1, 1))
      Map.merge(kernel, %{function: function, calls: calls, nanoseconds: nanoseconds})
    end

    launches = Enum.map(launches, time)
    loops = launches |> loops(program, records) |> Enum.map(time)
    kernels = Enum.sort_by(launches ++ loops, & &1.step)
    kernels = for kernel <- kernels, do: %{kernel | step: first_step + kernel.step}
    next_step = Enum.max([first_step | Enum.map(kernels, &(&1.step + 1))])
    {%{function: function, runs: runs, kernels: kernels, first_step: first_step}, next_step}
  end

  # Any timed step that launches nothing is the end of a loop kernel.
  defp loops(launches, program, records) do
    steps = records |> Enum.flat_map(&Map.keys(&1.totals)) |> Enum.uniq()
    inside = launches |> Enum.filter(&(&1.calls == 0)) |> Enum.group_by(& &1.loop_step)

    for step <- steps -- Enum.map(launches, & &1.step),
        do: loop(step, program.device, Map.get(inside, step, []))
  end

  defp loop(step, device, small) do
    names = fn field -> small |> Enum.flat_map(& &1[field]) |> Enum.uniq() end

    %{
      step: step,
      loop_step: step,
      kind: "loop",
      device: device,
      fallback: nil,
      ops: names.(:ops),
      boundary: "",
      inputs: [],
      outputs: [],
      shapes: if(small == [], do: "", else: Format.count(length(small), "small kernel")),
      layers: names.(:layers),
      reads: names.(:reads),
      flops: 0,
      bytes: 0,
      code: "",
      wgsl: nil
    }
  end

  defp name(%Program{function: nil, entries: [entry]}), do: "entry #{Format.one_line(entry.name)}"
  defp name(%Program{function: function}), do: function || "a recording"

  defp functions(programs) do
    for {function, programs} <- Enum.group_by(programs, & &1.function) do
      runs = Enum.sum(for program <- programs, do: program.runs)
      %{function: function, runs: runs, nanoseconds: total(Enum.flat_map(programs, & &1.kernels))}
    end
    |> Enum.sort_by(& &1.nanoseconds, :desc)
  end

  defp total(kernels), do: Enum.sum(for kernel <- kernels, do: kernel.nanoseconds)

  # Of two in the middle, the lesser, as noise only adds time.
  defp median(items, by), do: items |> Enum.sort_by(by) |> Enum.at(div(length(items) - 1, 2))

  defimpl String.Chars do
    def to_string(profile), do: Report.text(profile, :infinity)
  end

  defimpl Inspect do
    # With the headlines, this many fill a terminal of 24 lines.
    @groups 15

    def inspect(profile, %{limit: limit}) do
      most = if limit == :infinity, do: limit, else: @groups
      Format.inspected(@for, Report.text(profile, most))
    end
  end
end
