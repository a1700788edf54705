defmodule Examples.Scene do
  @moduledoc "A 1080p NV12 frame: a yellow sun in a blue sky, and a red house on green grass."

  @doc "The Y plane, a byte for each pixel."
  @spec luma() :: binary()
  def luma, do: for(y <- 0..1079, x <- 0..1919, into: <<>>, do: <<elem(yuv(y, x), 0)>>)

  @doc "The UV plane, two bytes for each four pixels."
  @spec chroma() :: binary()
  def chroma do
    for y <- 0..1079//2, x <- 0..1919//2, {_luma, u, v} = yuv(y, x), into: <<>>, do: <<u, v>>
  end

  defp yuv(y, x) when (x - 1500) * (x - 1500) + (y - 260) * (y - 260) < 150 * 150,
    do: {210, 16, 146}

  defp yuv(y, x) when y in 640..859 and x in 540..659, do: {235, 128, 128}
  defp yuv(y, x) when y in 500..859 and x in 350..849, do: {81, 90, 240}
  defp yuv(y, x) when y in 250..499 and abs(x - 600) * 10 < (y - 250) * 13, do: {50, 118, 140}
  defp yuv(y, x) when y > 700 + div((x - 1300) * (x - 1300), 12_000), do: {110, 90, 80}
  defp yuv(y, _x), do: {130 + div(y, 12), 180 - div(y, 24), 95 + div(y, 40)}
end
