defmodule ExCubecl.Profile.Report do
  @moduledoc false
  # A profile in words and cells, for a terminal, a notebook and a chart alike.

  alias ExCubecl.{Format, Profile}
  alias ExCubecl.Profile.Groups

  @columns [
    share: :right,
    time: :right,
    calls: :right,
    kernel: :left,
    shapes: :left,
    "GFLOP/s": :right,
    "GB/s": :right,
    where: :left
  ]

  @listed 4

  # Layers and ops that say nothing of the work, or nothing that the kernel's kind does not.
  @vague ~w(custom nx container if_present optional view contract attention)

  @spec columns() :: [{atom(), :left | :right}]
  def columns, do: @columns

  @doc "The whole time, and how it divides among functions and among kinds of kernel."
  @spec headlines(Profile.t()) :: [String.t(), ...]
  def headlines(%Profile{groups: groups} = profile) do
    [kernels, calls] =
      for count <- [:kernels, :calls], do: Enum.sum(for group <- groups, do: group[count])

    runs = if profile.runs == 1, do: "in one run", else: "as the median of #{profile.runs} runs"

    whole =
      "#{Format.nanoseconds(profile.elapsed)} #{runs}, with " <>
        "#{Format.nanoseconds(profile.nanoseconds)} in #{Format.count(calls, "call")} of " <>
        Format.count(kernels, "kernel")

    functions = for function <- profile.functions, do: {called(function), function.nanoseconds}
    kinds = for group <- groups, do: {group.kind, group.nanoseconds}
    parts = [{"By function", functions}, {"By kind", kinds}]
    [whole | for({title, [_ | _] = times} <- parts, do: "#{title}: #{shares(times, profile)}")]
  end

  @doc "The cells of the slowest groups, and then of all the others together."
  @spec rows(Profile.t(), pos_integer() | :infinity) :: [%{atom() => String.t() | float()}]
  def rows(%Profile{groups: groups} = profile, most) do
    # One more group takes no more room than the line that would stand for it.
    {shown, others} =
      if length(groups) - 1 > most, do: Enum.split(groups, most), else: {groups, []}

    devices = groups |> Enum.map(& &1.device) |> Enum.uniq()
    rows = for group <- shown, do: Map.merge(row(group, devices), times([group], profile))
    blank = Map.new(@columns, fn {column, _alignment} -> {column, ""} end)
    rest = %{blank | kernel: "#{length(others)} other groups"}
    if others == [], do: rows, else: rows ++ [Map.merge(rest, times(others, profile))]
  end

  @spec text(Profile.t(), pos_integer() | :infinity) :: String.t()
  def text(%Profile{groups: []} = profile, _most), do: hd(headlines(profile))

  def text(profile, most) do
    {names, alignments} = Enum.unzip(@columns)
    cells = for row <- rows(profile, most), do: for(name <- names, do: row[name])
    table = Format.table([Enum.map(names, &Atom.to_string/1) | cells], alignments)
    Enum.join(headlines(profile) ++ ["", table], "\n")
  end

  defp called(%{function: function, runs: runs}), do: Format.times(function, runs)

  defp shares(times, profile) do
    {first, rest} =
      times
      |> Enum.group_by(&elem(&1, 0), &elem(&1, 1))
      |> Enum.map(fn {name, times} -> {name, Enum.sum(times)} end)
      |> Enum.sort_by(&elem(&1, 1), :desc)
      |> Enum.split(@listed)

    others = {"other", Enum.sum(for {_name, time} <- rest, do: time)}
    shown = if rest == [], do: first, else: first ++ [others]
    Enum.map_join(shown, ", ", fn {name, time} -> "#{percent(time, profile)} #{name}" end)
  end

  defp times(groups, profile) do
    time = Enum.sum(for group <- groups, do: group.nanoseconds)

    %{
      fraction: time / max(profile.nanoseconds, 1),
      share: percent(time, profile),
      time: Format.nanoseconds(time),
      calls: Integer.to_string(Enum.sum(for group <- groups, do: group.calls))
    }
  end

  defp row(group, devices) do
    device = if devices == [:cpu], do: "", else: " on #{Format.device(group.device)}"

    %{
      kernel: Format.times(group.kind, group.kernels) <> device,
      shapes: group.shapes,
      "GFLOP/s": rate(group.gflops),
      "GB/s": rate(group.gigabytes_per_second),
      where: where(group)
    }
  end

  defp where(group) do
    what = with [] <- group.layers -- @vague, do: Enum.uniq(group.ops) -- @vague
    parts = for names <- [what, Groups.patterns(group.reads)], names != [], do: some(names)
    Enum.join(parts, " of ")
  end

  defp some(names) do
    case Enum.split(names, @listed) do
      {first, []} -> Enum.map_join(first, ", ", &Format.cut(Format.one_line(&1), 100))
      {first, _rest} -> some(first) <> ", …"
    end
  end

  defp percent(time, profile), do: "#{round(100 * time / max(profile.nanoseconds, 1))}%"

  defp rate(nil), do: ""
  defp rate(rate), do: :erlang.float_to_binary(rate, decimals: 1)
end
