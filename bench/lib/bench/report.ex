defmodule Bench.Report do
  @moduledoc "Measurements as Markdown tables, padded so that they read well in a terminal too."

  alias Bench.{Limits, Measurement}

  @program_widths [9, 20, 30, -9, 17, -9, -7, -12, -7]
  @class_widths [9, 17, -8, -7, -8, 60]
  # One weak spot of a peer's must not carry a whole class.
  @ratio_cap 4

  @doc "The machine, the versions and the head of the table of programs."
  @spec header(Limits.t(), %{String.t() => String.t()}) :: iodata()
  def header(limits, versions) do
    [
      """
      #{processor()}, #{System.schedulers_online()} cores: \
      #{round(limits.flops_per_second / 1.0e9)} GFLOP/s in f32, \
      #{round(limits.bytes_per_second / 1.0e9)} GB/s read plus written in a 16 MB copy, and \
      #{round(limits.read_per_second / 1.0e9)} GB/s read from 512 MB.
      Elixir #{System.version()}, Nx #{Application.spec(:nx, :vsn)}, \
      #{Enum.map_join(versions, ", ", fn {name, version} -> "#{name} #{version}" end)}.
      Times are medians. A ratio above 1 means that ExCubecl is faster. \
      Memory is its planned peak as a share of XLA's.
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

  @doc "The table of classes, and why any program failed."
  @spec summary([Measurement.t()]) :: iodata()
  def summary(measurements) do
    ratios =
      for m <- measurements, {peer, time} <- m.peer_times do
        {{m.program.class, peer}, {time / m.time, name(m)}}
      end

    classes =
      for {{class, peer} = key, _ratio} <- Enum.uniq_by(ratios, &elem(&1, 0)) do
        row([class, peer | class_cells(for {^key, ratio} <- ratios, do: ratio)], @class_widths)
      end

    [
      "\nGeometric means of the ratios, with each capped at #{@ratio_cap} and as they are:\n\n",
      head(~w(Class Peer Programs Capped Uncapped Worst), @class_widths),
      classes,
      for(m <- measurements, m.failure, do: "\n#{name(m)} failed: #{m.failure}\n")
    ]
  end

  @doc "A class's figure."
  @spec capped_mean([number()]) :: float()
  def capped_mean(ratios), do: ratios |> Enum.map(&min(&1, @ratio_cap)) |> geomean()

  defp outcomes(%Measurement{failure: nil, peer_times: [], time: time}, _limits) do
    [[duration(time), "", "", "", "", ""]]
  end

  defp outcomes(%Measurement{failure: nil} = measurement, limits) do
    share =
      case Limits.share(limits, measurement) do
        {share, limit} -> "#{round(share * 100)}% of #{limit}"
        nil -> ""
      end

    memory = if measurement.memory, do: "#{round(measurement.memory * 100)}%", else: ""

    for {peer, time} <- measurement.peer_times do
      [
        duration(measurement.time),
        peer,
        duration(time),
        ratio(time / measurement.time),
        share,
        memory
      ]
    end
  end

  defp outcomes(_failed, _limits), do: [["failed", "", "", "", "", ""]]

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
end
