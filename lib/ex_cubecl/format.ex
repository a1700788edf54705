defmodule ExCubecl.Format do
  @moduledoc false
  # The text forms that explanations and profiles share.

  defguardp is_control(byte) when byte < 32 or byte == 127

  @spec bytes(non_neg_integer()) :: String.t()
  def bytes(count), do: scaled(count, ["B", "kB", "MB", "GB"])

  @spec nanoseconds(non_neg_integer()) :: String.t()
  def nanoseconds(count), do: scaled(count, ["ns", "µs", "ms", "s"])

  @spec count(non_neg_integer(), String.t()) :: String.t()
  def count(1, noun), do: "1 #{noun}"
  def count(count, noun), do: "#{count} #{noun}s"

  @spec device(ExCubecl.Device.t()) :: String.t()
  def device(:cpu), do: "cpu"
  def device({:gpu, index}), do: "gpu #{index}"

  @doc "Each name once, in order of first use, with how often it comes."
  @spec tally([String.t()]) :: String.t()
  def tally(names) do
    counts = Enum.frequencies(names)
    names |> Enum.uniq() |> Enum.map_join(", ", &times(&1, counts[&1]))
  end

  @doc "A user's text, with what would break a line or steer a terminal written as an escape."
  @spec one_line(String.t()) :: String.t()
  def one_line(text), do: if(plain?(text), do: text, else: escaped(text))

  defp plain?(<<byte, rest::binary>>), do: not is_control(byte) and plain?(rest)
  defp plain?(<<>>), do: true

  defp escaped(text) do
    for <<byte <- text>>, into: "" do
      if is_control(byte), do: "\\x" <> Base.encode16(<<byte>>), else: <<byte>>
    end
  end

  @doc "At most so many characters of it."
  @spec cut(String.t(), pos_integer()) :: String.t()
  def cut(text, most),
    do: if(String.length(text) > most, do: String.slice(text, 0, most - 1) <> "…", else: text)

  @spec times(String.t(), pos_integer()) :: String.t()
  def times(name, 1), do: name
  def times(name, count), do: "#{name} ×#{count}"

  @doc "Lines of cells, with each column aligned to the `:left` or the `:right`."
  @spec table([[String.t()]], [:left | :right]) :: String.t()
  def table(rows, alignments) do
    widths =
      Enum.zip_with(rows, fn cells -> cells |> Enum.map(&String.length/1) |> Enum.max() end)

    Enum.map_join(rows, "\n", fn row ->
      [row, widths, alignments]
      |> Enum.zip_with(&pad/1)
      |> Enum.join("  ")
      |> String.trim_trailing()
    end)
  end

  @doc "Lines of text, as the inspected form of a struct."
  @spec inspected(module(), String.t()) :: Inspect.Algebra.t()
  def inspected(module, text) do
    import Inspect.Algebra
    lines = for text <- String.split(text, "\n"), do: concat(line(), string(text))
    concat(["##{inspect(module)}<", nest(concat(lines), 2), line(), ">"])
  end

  defp pad([cell, width, :left]), do: String.pad_trailing(cell, width)
  defp pad([cell, width, :right]), do: String.pad_leading(cell, width)

  defp scaled(value, [_ | [_ | _] = larger]) when value >= 1000, do: scaled(value / 1000, larger)
  defp scaled(value, [unit | _]) when is_integer(value), do: "#{value} #{unit}"
  defp scaled(value, [unit | _]), do: "#{:erlang.float_to_binary(value, decimals: 1)} #{unit}"
end
