if Code.ensure_loaded?(Kino.Render) do
  defmodule ExCubecl.Notebook do
    @moduledoc false
    # Profiles and explanations as Livebook shows them. It is compiled only in a project that has Kino.

    alias ExCubecl.{Explanation, Format, Profile}
    alias ExCubecl.Profile.Report

    @max_rows 25

    # A drawing with more ops than this is too small to read, and one with 500 edges is refused.
    @max_drawn_ops 60
    @max_edges 400

    @spec profile(Profile.t()) :: Kino.Layout.t()
    def profile(profile) do
      [whole | parts] = Report.headlines(profile)
      headlines = Enum.join(["**#{whole}**" | Enum.map(parts, &code/1)], "\n\n")

      rows =
        for row <- Report.rows(profile, @max_rows),
            do: %{
              row
              | time: unbroken(row.time),
                shapes: shapes(row.shapes),
                where: code(row.where)
            }

      Kino.Layout.grid([
        Kino.Markdown.new(headlines),
        Kino.Image.new(Profile.to_svg(profile), :svg),
        Kino.Markdown.new(table(Report.columns(), rows))
      ])
    end

    @spec explanation(Explanation.t()) :: Kino.Layout.t()
    def explanation(%{kernels: kernels} = explanation) do
      columns = for name <- ~w(kernel shapes ops layers reads boundary)a, do: {name, :left}
      rows = kernels |> Enum.take(@max_rows) |> Enum.with_index(&row/2)
      text = ["**#{Explanation.headline(explanation)}**", table(columns, rows)]
      note = part("The table has", length(rows), kernels)

      Kino.Layout.grid([
        Kino.Markdown.new(Enum.join(text ++ List.wrap(note), "\n\n")),
        drawing(explanation, drawable(explanation))
      ])
    end

    defp row(kernel, index) do
      %{
        kernel: Explanation.title(kernel, index),
        shapes: shapes(kernel.shapes),
        ops: code(Format.tally(kernel.ops)),
        layers: code(Enum.join(kernel.layers, ", ")),
        reads: code(Format.cut(Enum.join(kernel.reads, ", "), 120)),
        boundary: Enum.join([kernel.boundary | List.wrap(kernel.fallback)], "; ")
      }
    end

    # How many of the first kernels have few enough ops.
    defp drawable(%{drawing: %{nodes: nodes}, kernels: kernels}) do
      drawn = for {_label, kernel} <- nodes, kernel != nil, do: kernel
      max(Enum.at(drawn, @max_drawn_ops, length(kernels)), 1)
    end

    defp drawing(explanation, count) do
      diagram = Explanation.to_mermaid(explanation, kernels: 1..count)

      cond do
        length(:binary.matches(diagram, "-->")) <= @max_edges and byte_size(diagram) < 50_000 ->
          Kino.Mermaid.new(diagram, caption: part("This is", count, explanation.kernels))

        count > 1 ->
          drawing(explanation, div(count, 2))

        true ->
          Kino.Markdown.new("Its first kernel is too large for Mermaid. Try `to_dot/2`.")
      end
    end

    defp part(_subject, count, kernels) when count >= length(kernels), do: nil

    defp part(subject, count, kernels),
      do: "#{subject} the first #{count} of #{length(kernels)} kernels."

    defp table(columns, rows) do
      {names, alignments} = Enum.unzip(columns)
      rules = Enum.map(alignments, &if(&1 == :left, do: "---", else: "--:"))

      cells =
        for row <- rows, do: for(name <- names, do: cell(row[name]))

      Enum.map_join([names, rules | cells], "\n", &"| #{Enum.join(&1, " | ")} |")
    end

    # Neither a bar nor the backslashes before it may end the cell.
    defp cell(text), do: String.replace(text, ~r/(\\*)\|/, ~S"\1\1\\|")

    # A narrow column would break a line inside these.
    defp shapes(text), do: code(String.replace(text, ", ", ","))
    defp unbroken(text), do: String.replace(text, " ", "\u00A0")

    # Markdown leaves alone what is between more backticks than it has.
    defp code(""), do: ""

    defp code(text) do
      longest = Enum.max([0 | for([run] <- Regex.scan(~r/`+/, text), do: byte_size(run))])
      fence = String.duplicate("`", longest + 1)
      "#{fence} #{text} #{fence}"
    end
  end

  defimpl Kino.Render, for: ExCubecl.Profile do
    def to_livebook(profile), do: Kino.Render.to_livebook(ExCubecl.Notebook.profile(profile))
  end

  defimpl Kino.Render, for: ExCubecl.Explanation do
    def to_livebook(explanation),
      do: Kino.Render.to_livebook(ExCubecl.Notebook.explanation(explanation))
  end
end
