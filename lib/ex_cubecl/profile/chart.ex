defmodule ExCubecl.Profile.Chart do
  @moduledoc false
  # The slowest groups of a profile as bars, in SVG.

  alias ExCubecl.{Format, Profile}
  alias ExCubecl.Profile.Report

  @bars 10
  @width 880
  @bar_width 200
  @row_height 40

  @spec svg(Profile.t()) :: String.t()
  def svg(profile) do
    rows = Report.rows(profile, @bars)
    longest = Enum.max([1.0e-9 | Enum.map(rows, & &1.fraction)])
    height = @row_height * length(rows) + 16

    """
    <svg xmlns="http://www.w3.org/2000/svg" width="#{@width}" height="#{height}" \
    viewBox="0 0 #{@width} #{height}" font-family="sans-serif" font-size="13">
    <rect width="100%" height="100%" fill="white"/>
    #{Enum.with_index(rows, &bar(&1, &2, longest))}</svg>
    """
  end

  defp bar(row, index, longest) do
    length = max(round(@bar_width * row.fraction / longest), 1)
    left = @bar_width + 130
    title = if row.shapes == "", do: row.kernel, else: "#{row.kernel}: #{row.shapes}"

    """
    <g transform="translate(0 #{8 + @row_height * index})">
    <text x="42" y="24" text-anchor="end" font-weight="bold">#{row.share}</text>
    <text x="112" y="24" text-anchor="end" fill="#556070">#{row.time}</text>
    <rect x="120" y="8" width="#{length}" height="24" rx="2" fill="#5b7fd6"/>
    <text x="#{left}" y="17">#{text(title, 76)}</text>
    <text x="#{left}" y="32" font-size="11" fill="#556070">#{text(row.where, 92)}</text>
    </g>
    """
  end

  defp text(text, most),
    do: text |> Format.cut(most) |> String.replace(["&", "<", ">"], &"&##{:binary.first(&1)};")
end
