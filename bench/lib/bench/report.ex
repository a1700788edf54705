defmodule Bench.Report do
  @moduledoc "Measurements as Markdown tables, padded so that they read well in a terminal too."

  alias Bench.{Limits, Measurement}

  @program_widths [9, 21, 30, -9, 17, -9, -7, -16, -7]
  @model_widths [9, 21, 15, -10, 17, -10, -7, -6, -16, -7, -7, -17]
  @class_widths [9, 17, -8, -7, -8, 60]
  # One weak spot of a peer's must not carry a whole class.
  @ratio_cap 4

  @doc "The machine, the versions and the head of the table of programs."
  @spec header(Limits.t(), %{String.t() => String.t()}) :: iodata()
  def header(limits, versions) do
    [
      """
      #{processor()}, #{System.schedulers_online()} cores: \
      #{Enum.map_join(limits.peaks, ", ", &peak/1)}, \
      #{round(limits.bytes_per_second / 1.0e9)} GB/s read plus written in a 16 MB copy, and \
      #{round(limits.read_per_second / 1.0e9)} GB/s read from 512 MB.
      Elixir #{System.version()}, Nx #{Application.spec(:nx, :vsn)}, \
      #{Enum.map_join(versions, ", ", fn {name, version} -> "#{name} #{version}" end)}.
      Times are medians. A ratio above 1 means that ExCubecl is faster. \
      Memory is its planned peak as a share of XLA's, with its size where that is over twice.
      #{busy_warning()}
      """,
      head(~w(Class Program Inputs ExCubecl Peer Time Ratio Limit Memory), @program_widths)
    ]
  end

  @doc "A program's rows, one for each peer."
  @spec rows(Measurement.t(), Limits.t()) :: iodata()
  def rows(%Measurement{program: program} = measurement, limits) do
    for cells <- outcomes(measurement, limits) do
      row([program.class, program.name, measurement.description | cells], @program_widths)
    end
  end

  @doc "The tables of models and of classes, and why any program failed."
  @spec summary([Measurement.t()], Limits.t()) :: iodata()
  def summary(measurements, limits) do
    ratios =
      for m <- measurements, {peer, %{time: time}} <- m.peers do
        {{m.program.class, peer}, {time / m.ours.time, name(m)}}
      end

    classes =
      for {{class, peer} = key, _ratio} <- Enum.uniq_by(ratios, &elem(&1, 0)) do
        row([class, peer | class_cells(for {^key, ratio} <- ratios, do: ratio)], @class_widths)
      end

    [
      models(for(%{program: %{work: %{}}, failure: nil} = m <- measurements, do: m), limits),
      "\nGeometric means of the ratios, with each capped at #{@ratio_cap} and as they are:\n\n",
      head(~w(Class Peer Programs Capped Uncapped Worst), @class_widths),
      classes,
      for(m <- measurements, m.failure, do: "\n#{name(m)} failed: #{m.failure}\n")
    ]
  end

  @doc "A class's figure."
  @spec capped_mean([number()]) :: float()
  def capped_mean(ratios), do: ratios |> Enum.map(&min(&1, @ratio_cap)) |> geomean()

  defp outcomes(%Measurement{failure: nil, peers: [], ours: %{time: time}}, _limits) do
    [[duration(time), "", "", "", "", ""]]
  end

  defp outcomes(%Measurement{failure: nil} = measurement, limits) do
    for {peer, %{time: time}} <- measurement.peers do
      [
        duration(measurement.ours.time),
        peer,
        duration(time),
        ratio(time / measurement.ours.time),
        share(measurement, limits),
        memory(measurement.memory)
      ]
    end
  end

  defp outcomes(_failed, _limits), do: [["failed", "", "", "", "", ""]]

  defp models([], _limits), do: []

  defp models(measurements, limits) do
    titles = ~w(Class Program Inputs ExCubecl Peer Speed Ratio Target Limit Weights Peer's)

    [
      """

      Models. Weights are the memory that stays held after the timed calls, and the peer's are as it \
      stores them. A distance from the f32 result is ours and then the peer's: nats for SmolLM2, and \
      one less the cosine for MiniLM.

      """,
      head(titles ++ ["Distance from f32"], @model_widths),
      for(
        m <- measurements,
        peer <- m.peers,
        do: row(model_cells(m, peer, limits), @model_widths)
      )
    ]
  end

  defp model_cells(
         %Measurement{program: program, ours: ours} = measurement,
         {label, peer},
         limits
       ) do
    [
      program.class,
      program.name,
      measurement.description,
      speed(program.work, ours.time),
      label,
      speed(program.work, peer.time),
      ratio(peer.time / ours.time),
      if(program.targets[label], do: "#{program.targets[label]}x"),
      share(measurement, limits),
      megabytes(ours.weight_bytes),
      megabytes(peer.weight_bytes),
      if(ours.distance, do: "#{decimals(ours.distance, 4)}, #{decimals(peer.distance, 4)}")
    ]
  end

  defp speed(%{tokens: tokens}, ns), do: "#{round(tokens * 1.0e9 / ns)} tok/s"
  defp speed(_work, ns), do: duration(ns)

  defp megabytes(bytes), do: if(bytes, do: "#{round(bytes / 1.0e6)} MB")

  defp share(measurement, limits) do
    with {share, limit} <- Limits.share(limits, measurement),
         do: "#{round(share * 100)}% of #{limit}"
  end

  defp peak({:int8, rate}), do: "#{round(rate / 1.0e9)} GOP/s in int8"
  defp peak({type, rate}), do: "#{round(rate / 1.0e9)} GFLOP/s in #{type}"

  defp class_cells(named_ratios) do
    {ratios, _names} = Enum.unzip(named_ratios)
    {worst, name} = Enum.min(named_ratios)
    means = [ratio(capped_mean(ratios)), ratio(geomean(ratios))]
    [length(ratios)] ++ means ++ ["#{ratio(worst)} #{name}"]
  end

  defp geomean(values), do: Enum.product(values) ** (1 / length(values))

  defp name(measurement), do: "#{measurement.program.name}, #{measurement.description}"

  defp ratio(value), do: "#{decimals(value, 2)}x"

  defp duration(ns) when ns < 1.0e6, do: "#{decimals(ns / 1.0e3, 1)} µs"
  defp duration(ns) when ns < 1.0e8, do: "#{decimals(ns / 1.0e6, 2)} ms"
  defp duration(ns), do: "#{round(ns / 1.0e6)} ms"

  defp decimals(value, count), do: :erlang.float_to_binary(value, decimals: count)

  defp head(titles, widths) do
    rules = for width <- widths, do: if(width < 0, do: "--:", else: "---")
    [row(titles, widths), row(rules, widths)]
  end

  # A negative width aligns to the right.
  defp row(cells, widths) do
    padded =
      Enum.zip_with(cells, widths, fn
        cell, width when width < 0 -> String.pad_leading("#{cell}", -width)
        cell, width -> String.pad_trailing("#{cell}", width)
      end)

    "| #{Enum.join(padded, " | ")} |\n"
  end

  defp busy_warning do
    with {:ok, averages} <- File.read("/proc/loadavg"),
         {load, _rest} <- Float.parse(averages),
         true <- load > System.schedulers_online() do
      "The machine was busy, with a load average of #{load}. Do not rely on these times.\n"
    else
      _quiet -> ""
    end
  end

  defp processor do
    with {:ok, info} <- File.read("/proc/cpuinfo"),
         [_line, name] <- Regex.run(~r/model name\s*: (.*)/, info) do
      if info =~ "avx512f", do: "#{name} with AVX-512", else: "#{name} without AVX-512"
    else
      _unknown -> "#{:erlang.system_info(:system_architecture)}"
    end
  end

  defp memory(nil), do: ""
  defp memory({ours, xla}) when ours <= 2 * xla, do: "#{round(100 * ours / xla)}%"
  defp memory({ours, xla}), do: "#{round(100 * ours / xla)}% (#{ceil(ours / 1000)} kB)"
end
