defmodule ExCubecl.Buffer do
  @moduledoc """
  The types of a buffer: a tensor of fixed shape and type, whose contents kernels replace.

  The functions are in `ExCubecl`, from `ExCubecl.buffer/4` on.
  """

  import ExCubecl.Outcome

  alias ExCubecl.{Command, Device, Native, Pressure, Storage}

  @typedoc "The garbage collector frees it."
  @type t :: reference()

  @type shape :: [non_neg_integer()] | tuple()

  @typedoc ~S'Such as `:f32`, `"f32"` or `{:f, 32}`.'
  @type type :: atom() | String.t() | ExCubecl.type()

  @typedoc "A complex element is two numbers. An integer of under 8 bits takes a byte."
  @type data :: binary() | [number() | :nan | :infinity | :neg_infinity | list()]

  # Each type as Nx writes it, with its stored type and the bytes of an element.
  @types [
           {{:f, 8}, :f8e5m2, 1},
           {{:f8_e4m3fn, 8}, :f8e4m3, 1},
           {{:bf, 16}, :bf16, 2},
           {{:c, 64}, :f32, 8},
           {{:c, 128}, :f64, 16}
         ] ++
           for(
             {kind, widths} <- [
               f: [16, 32, 64],
               s: [2, 4, 8, 16, 32, 64],
               u: [2, 4, 8, 16, 32, 64]
             ],
             bits <- widths,
             do: {{kind, bits}, :"#{kind}#{bits}", div(bits + 7, 8)}
           )

  @doc false
  @spec new(data(), shape(), type(), keyword()) :: ExCubecl.outcome(t())
  def new(data, shape, type, opts) do
    of(fn ->
      unless Keyword.keyword?(opts), do: expected!("options as a keyword list", opts)
      device = opts |> Keyword.validate!([:device]) |> Device.resolve()
      {shape, type} = {shape!(shape), type!(type)}
      {:ok, data |> storage!(shape, type, device) |> wrap(shape, type)}
    end)
  end

  @doc false
  @spec shape(t()) :: ExCubecl.outcome([non_neg_integer()])
  def shape(buffer), do: of(fn -> {:ok, info!(buffer).shape} end)

  @doc false
  @spec dtype(t()) :: ExCubecl.outcome(String.t())
  def dtype(buffer), do: of(fn -> {:ok, name(info!(buffer).type)} end)

  @doc false
  @spec size(t()) :: ExCubecl.outcome(non_neg_integer())
  def size(buffer), do: of(fn -> {:ok, info!(buffer).size} end)

  @doc false
  @spec read(t()) :: ExCubecl.outcome(binary())
  def read(buffer) do
    of(fn ->
      storage = contents!(buffer)
      binary = Storage.to_binary(storage)
      Storage.deallocate(storage)
      {:ok, binary}
    end)
  end

  @doc false
  @spec write(t(), data()) :: ExCubecl.outcome()
  def write(buffer, data) do
    of(fn ->
      %{shape: shape, type: type, device: device} = info!(buffer)
      buffer |> Native.buffer_write(storage!(data, shape, type, device)) |> Command.wait()
    end)
  end

  @doc false
  @spec free(t()) :: ExCubecl.outcome()
  def free(buffer), do: of(fn -> Native.buffer_free(buffer) end)

  @doc false
  @spec info!(t()) :: %{
          shape: [non_neg_integer()],
          type: ExCubecl.type(),
          size: non_neg_integer(),
          device: Device.t()
        }
  def info!(buffer) do
    {stored, info} = buffer |> Native.buffer_info() |> Map.split([:dtype, :complex])
    Map.put(info, :type, from_stored(stored.dtype, stored.complex))
  end

  @doc false
  @spec contents!(t()) :: Storage.t()
  def contents!(buffer) do
    # A writer that fails leaves the earlier contents, and reports through its own id.
    if writer = Native.buffer_writer(buffer), do: Command.wait(writer)
    Native.buffer_contents(buffer)
  end

  @doc false
  # Takes the storage over, and deallocates its reference.
  @spec wrap(Storage.t(), [non_neg_integer()], ExCubecl.type()) :: t()
  def wrap(storage, shape, type), do: Native.buffer_new(storage, shape, complex?(type))

  @doc false
  @spec shape!(shape()) :: [non_neg_integer()]
  def shape!(shape) when is_tuple(shape), do: shape!(Tuple.to_list(shape))

  def shape!(shape) do
    if sizes?(shape), do: shape, else: expected!("a shape as a list of sizes", shape)
  end

  defp sizes?([size | rest]), do: is_integer(size) and size >= 0 and sizes?(rest)
  defp sizes?(rest), do: rest == []

  @doc false
  @spec type!(type()) :: ExCubecl.type()
  def type!(type) do
    case lookup(type) do
      nil ->
        expected!("one of the types #{Enum.map_join(@types, ", ", &name(elem(&1, 0)))}", type)

      type ->
        type
    end
  end

  for {{kind, bits} = type, stored, size} <- @types do
    name = if kind == :f8_e4m3fn, do: "#{kind}", else: "#{kind}#{bits}"

    defp lookup(type) when type in unquote([type, name, String.to_atom(name)]), do: unquote(type)
    defp name(unquote(type)), do: unquote(name)
    defp to_stored(unquote(type)), do: unquote({stored, size})
    defp from_stored(unquote(stored), unquote(kind == :c)), do: unquote(type)
  end

  defp lookup(_other), do: nil

  defp complex?({kind, _bits}), do: kind == :c

  defp storage!(binary, shape, type, device) when is_binary(binary) do
    {stored, size} = to_stored(type)
    check_count!(byte_size(binary), Enum.product(shape) * size, "bytes", shape, type)

    case type do
      # Going through numbers checks their range.
      {:s, bits} when bits < 8 ->
        storage!(for(<<x::signed <- binary>>, do: x), shape, type, device)

      {:u, bits} when bits < 8 ->
        storage!(:binary.bin_to_list(binary), shape, type, device)

      _whole_bytes ->
        Storage.from_binary(binary, stored, device)
    end
  end

  defp storage!(list, shape, type, device) when is_list(list) do
    {{stored, size}, count} = {to_stored(type), Enum.product(shape)}
    numbers = flatten!(list)

    check_count!(
      length(numbers),
      if(complex?(type), do: 2 * count, else: count),
      "numbers",
      shape,
      type
    )

    Pressure.expect(count * size)
    Native.storage_from_numbers(numbers, stored, device)
  end

  defp storage!(other, _shape, _type, _device), do: expected!("a list or a binary", other)

  defp flatten!(list) do
    cond do
      List.improper?(list) -> expected!("a proper list", list)
      not is_list(List.first(list)) -> list
      Enum.all?(list, &equally_long?(&1, hd(list))) -> list |> Enum.concat() |> flatten!()
      true -> expected!("nested lists of equal length", list)
    end
  end

  defp equally_long?(row, other) when length(row) == length(other), do: true
  defp equally_long?(_row, _other), do: false

  defp check_count!(count, count, _unit, _shape, _type), do: :ok

  defp check_count!(count, wanted, unit, shape, type) do
    expected!(
      "#{wanted} #{unit} for #{name(type)} #{inspect(shape, charlists: :as_lists)}",
      count
    )
  end
end
