defmodule Bench.Chart do
  @moduledoc "Draws each program's ratio to XLA as a dot on a logarithmic axis, a row for each class."

  alias Bench.{Measurement, Program, Report}

  @rows [
    models: "Models",
    scholar: "Scholar",
    media: "NxImage, NxSignal",
    training: "Axon training",
    fused: "Fused",
    movement: "Data movement",
    loops: "Loops",
    dense: "Dense",
    calls: "Small calls"
  ]
  @ticks [0.1, 0.25, 0.5, 1, 2, 4, 8, 16]
  @least 0.07
  @greatest 24
  @left 140
  @width 620
  @top 36
  @row_height 48

  @spec svg([Measurement.t()]) :: iodata()
  def svg(measurements) do
    bottom = @top + length(@rows) * @row_height

    [
      ~s(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 #{@left + @width + 20} #{bottom + 48}" ),
      ~s(font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>\n),
      text(@left, 20, "start", "A dot is a program, and a black bar is its class's mean."),
      for tick <- @ticks do
        colour = if tick == 1, do: "#666", else: "#ddd"
        [line(tick, @top, bottom, colour, 1), text(x(tick), bottom + 16, "middle", "#{tick}x")]
      end,
      Enum.with_index(@rows, &row(&1, @top + (&2 + 0.5) * @row_height, measurements)),
      text(@left + @width / 2, bottom + 38, "middle", "Times as fast as #{Program.xla()}"),
      "</svg>\n"
    ]
  end

  defp row({class, label}, y, measurements) do
    ratios =
      for %{program: %{class: ^class}} = measurement <- measurements,
          {peer, %{time: time}} <- measurement.peers,
          peer == Program.xla(),
          do: time / measurement.ours.time

    [
      text(@left - 12, y + 4, "end", label),
      Enum.with_index(ratios, &dot(&1, y + 5 * (rem(&2, 5) - 2))),
      if(ratios == [], do: [], else: line(Report.capped_mean(ratios), y - 15, y + 15, "black", 3))
    ]
  end

  defp dot(ratio, y) do
    colour = if ratio < 0.95, do: "#c0392b", else: "#2471a3"
    ~s(<circle cx="#{x(ratio)}" cy="#{y}" r="3.5" fill="#{colour}" fill-opacity="0.65"/>\n)
  end

  defp line(ratio, from, to, colour, width) do
    ~s(<path d="M#{x(ratio)} #{from}V#{to}" stroke="#{colour}" stroke-width="#{width}"/>\n)
  end

  defp text(x, y, anchor, words),
    do: ~s(<text x="#{x}" y="#{y}" text-anchor="#{anchor}">#{words}</text>\n)

  defp x(ratio) do
    shown = ratio |> max(@least) |> min(@greatest)
    round(@left + @width * :math.log(shown / @least) / :math.log(@greatest / @least))
  end
end
