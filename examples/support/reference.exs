defmodule Examples.Reference do
  @moduledoc """
  The image kernels by their definitions, in plain Elixir, to check buffers against.

  An image is its size and a function from `{y, x, channel}` to a sample, so that only the samples
  that are checked are computed.
  """

  @type size :: {pos_integer(), pos_integer(), pos_integer()}
  @type image :: {size(), ({integer(), integer(), integer()} -> number())}

  # A larger image is checked along its edges and on a grid.
  @most_places 60

  @doc "A buffer of the given shape, filled by a function of `{y, x, channel}`."
  @spec draw([pos_integer()], :u8 | :f32, keyword(), (tuple() -> number())) :: reference()
  def draw(shape, type, opts, sample) do
    {height, width, channels} = size(shape)

    bytes =
      for y <- 0..(height - 1), x <- 0..(width - 1), c <- 0..(channels - 1), into: <<>> do
        if type == :u8,
          do: <<round(sample.({y, x, c}))>>,
          else: <<sample.({y, x, c})::native-float-32>>
      end

    {:ok, buffer} = ExCubecl.buffer(bytes, shape, type, opts)
    buffer
  end

  @doc "A buffer of zeros."
  @spec blank([non_neg_integer()], :u8 | :f32, keyword()) :: reference()
  def blank(shape, type, opts) do
    bytes = :binary.copy(<<0>>, Enum.product(shape) * if(type == :u8, do: 1, else: 4))
    {:ok, buffer} = ExCubecl.buffer(bytes, shape, type, opts)
    buffer
  end

  @doc "A number from 0 to 255 that looks random."
  @spec noise(term()) :: byte()
  def noise(place), do: :erlang.phash2(place, 256)

  @doc "The same, from -128 to 127."
  @spec signed_noise(term()) :: integer()
  def signed_noise(place), do: noise(place) - 128

  @doc "A buffer's present contents. Beyond its edges, they are replicated."
  @spec image(reference()) :: image()
  def image(buffer) do
    {{:ok, shape}, {:ok, type}, {:ok, bytes}} =
      {ExCubecl.shape(buffer), ExCubecl.dtype(buffer), ExCubecl.read(buffer)}

    {height, width, channels} = size = size(shape)

    {size,
     fn {y, x, c} ->
       element(bytes, type, (clamp(y, height - 1) * width + clamp(x, width - 1)) * channels + c)
     end}
  end

  @doc "Applies a function to each sample."
  @spec map(image(), (number() -> number())) :: image()
  def map({size, at}, fun), do: {size, &fun.(at.(&1))}

  @doc "Leaves out so many pixels at each edge."
  @spec crop(image(), non_neg_integer()) :: image()
  def crop({{height, width, _channels}, _at} = image, edge),
    do: crop(image, {edge, edge}, {height - 2 * edge, width - 2 * edge})

  @doc "Keeps the pixels of this height and width from a top left corner."
  @spec crop(image(), {integer(), integer()}, {pos_integer(), pos_integer()}) :: image()
  def crop({{_height, _width, channels}, at}, {top, left}, {height, width}),
    do: {{height, width, channels}, fn {y, x, c} -> at.({y + top, x + left, c}) end}

  @doc "Weighs each pixel's neighbours along both axes."
  @spec blur(image(), [number()]) :: image()
  def blur({size, at}, weights \\ [1, 2, 1]) do
    taps = Enum.with_index(weights, -div(length(weights), 2))
    {size, &(weigh(at, &1, taps, taps) / Enum.sum(weights) ** 2)}
  end

  @doc "The magnitude of the gradient."
  @spec sobel(image()) :: image()
  def sobel({size, at}) do
    {smooth, slope} = {Enum.with_index([1, 2, 1], -1), Enum.with_index([-1, 0, 1], -1)}
    {size, &:math.sqrt(weigh(at, &1, smooth, slope) ** 2 + weigh(at, &1, slope, smooth) ** 2)}
  end

  @doc "Resamples at the centres of the new pixels."
  @spec resize(image(), pos_integer(), pos_integer(), :bilinear | :nearest | :antialias) ::
          image()
  def resize({{old_height, old_width, channels}, at}, height, width, method \\ :bilinear) do
    {{height, width, channels},
     fn {y, x, c} ->
       weigh(
         at,
         {0, 0, c},
         taps(method, y, old_height, height),
         taps(method, x, old_width, width)
       )
     end}
  end

  @doc "Converts with the published coefficients of a standard. `uv` has two channels."
  @spec nv12_to_rgb(image(), image(), :bt601_limited | :bt709_full) :: image()
  def nv12_to_rgb({{height, width, 1}, luma}, {_size, uv}, standard \\ :bt601_limited) do
    {black, rows} =
      case standard do
        :bt601_limited ->
          {16,
           {{1.164384, 0, 1.596027}, {1.164384, -0.391762, -0.812968}, {1.164384, 2.017232, 0}}}

        :bt709_full ->
          {0, {{1, 0, 1.5748}, {1, -0.187324, -0.468124}, {1, 1.8556, 0}}}
      end

    {{height, width, 3},
     fn {y, x, c} ->
       {from_y, from_u, from_v} = elem(rows, c)
       [u, v] = for part <- 0..1, do: uv.({div(y, 2), div(x, 2), part}) - 128
       from_y * (luma.({y, x, 0}) - black) + from_u * u + from_v * v
     end}
  end

  @doc "Raises unless the buffer holds the image: to 0.001 in f32, and rounded and saturated in u8."
  @spec check!(reference(), image()) :: :ok
  def check!(buffer, {{height, width, channels} = size, _at} = expected) do
    {^size, actual} = image(buffer)
    bytes? = ExCubecl.dtype(buffer) == {:ok, "u8"}

    {{_size, wanted}, bound} =
      if bytes?, do: {map(expected, &clamp(&1, 255)), 0.501}, else: {expected, 0.001}

    for y <- places(height),
        x <- places(width),
        c <- 0..(channels - 1),
        place = {y, x, c},
        abs(actual.(place) - wanted.(place)) > bound do
      raise "the sample at #{inspect(place)} is #{actual.(place)}, not #{wanted.(place)}"
    end

    :ok
  end

  defp places(size) when size <= @most_places, do: 0..(size - 1)

  defp places(size),
    do: Enum.concat([0..3, 4..(size - 5)//div(size, @most_places), (size - 4)..(size - 1)])

  defp size([height, width]), do: {height, width, 1}
  defp size([height, width, channels]), do: {height, width, channels}

  defp clamp(value, greatest), do: value |> max(0) |> min(greatest)

  defp element(bytes, "u8", index), do: :binary.at(bytes, index)

  defp element(bytes, "f32", index) do
    <<value::native-float-32>> = binary_part(bytes, 4 * index, 4)
    value
  end

  defp weigh(at, {y, x, c}, down, across) do
    Enum.sum(for {a, dy} <- down, {b, dx} <- across, do: a * b * at.({y + dy, x + dx, c}))
  end

  defp taps(:nearest, place, old, new), do: [{1, floor((place + 0.5) * old / new)}]

  defp taps(:antialias, place, old, new) do
    {centre, radius} = {(place + 0.5) * old / new - 0.5, max(old / new, 1)}
    near = max(ceil(centre - radius), 0)..min(floor(centre + radius), old - 1)
    total = Enum.sum(for at <- near, do: radius - abs(at - centre))
    for at <- near, do: {(radius - abs(at - centre)) / total, at}
  end

  defp taps(:bilinear, place, old, new) do
    centre = (place + 0.5) * old / new - 0.5
    [{1 - (centre - floor(centre)), floor(centre)}, {centre - floor(centre), floor(centre) + 1}]
  end
end
