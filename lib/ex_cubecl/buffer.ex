defmodule ExCubecl.Buffer do
  @moduledoc """
  The types of a buffer: a tensor of fixed shape and type, whose contents kernels replace.

  The functions are in `ExCubecl`, from `ExCubecl.buffer/4` on.
  """

  import ExCubecl.Outcome

  alias ExCubecl.{Command, Device, Native, Pressure, Storage, Type}

  @typedoc "The garbage collector frees it."
  @type t :: reference()

  @type shape :: [non_neg_integer()] | tuple()

  @typedoc ~S'Such as `:f32`, `"f32"` or `{:f, 32}`.'
  @type type :: atom() | String.t() | ExCubecl.type()

  @typedoc "A complex element is two numbers. An integer of under 8 bits takes a byte."
  @type data :: binary() | [number() | :nan | :infinity | :neg_infinity | list()]

  @doc false
  @spec new(data(), shape(), type(), keyword()) :: ExCubecl.outcome(t())
  def new(data, shape, type, opts) do
    of(fn ->
      device = opts |> options!() |> Keyword.validate!([:device]) |> Device.resolve()
      {shape, type} = {shape!(shape), Type.parse!(type)}
      {:ok, data |> storage!(shape, type, device) |> wrap(shape, type)}
    end)
  end

  @doc false
  @spec shape(t()) :: ExCubecl.outcome([non_neg_integer()])
  def shape(buffer), do: of(fn -> {:ok, info!(buffer).shape} end)

  @doc false
  @spec dtype(t()) :: ExCubecl.outcome(String.t())
  def dtype(buffer), do: of(fn -> {:ok, Type.name(info!(buffer).type)} end)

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
    Map.put(info, :type, Type.from_stored(stored.dtype, stored.complex))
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
  def wrap(storage, shape, type), do: Native.buffer_new(storage, shape, Type.complex?(type))

  @doc false
  @spec shape!(shape()) :: [non_neg_integer()]
  def shape!(shape) when is_tuple(shape), do: shape!(Tuple.to_list(shape))

  def shape!(shape) do
    if sizes?(shape), do: shape, else: expected!("a shape as a list of sizes", shape)
  end

  defp sizes?([size | rest]), do: is_integer(size) and size >= 0 and sizes?(rest)
  defp sizes?(rest), do: rest == []

  defp storage!(binary, shape, type, device) when is_binary(binary) do
    check_count!(byte_size(binary), Enum.product(shape) * Type.size(type), "bytes", shape, type)

    case type do
      # Going through numbers checks their range.
      {:s, bits} when bits < 8 ->
        storage!(for(<<x::signed <- binary>>, do: x), shape, type, device)

      {:u, bits} when bits < 8 ->
        storage!(:binary.bin_to_list(binary), shape, type, device)

      _whole_bytes ->
        Storage.from_binary(binary, Type.stored(type), device)
    end
  end

  defp storage!(list, shape, type, device) when is_list(list) do
    {numbers, count} = {flatten!(list), Enum.product(shape)}
    wanted = if Type.complex?(type), do: 2 * count, else: count
    check_count!(length(numbers), wanted, "numbers", shape, type)
    Pressure.expect(count * Type.size(type))
    Native.await(Native.storage_from_numbers(numbers, Type.stored(type), device))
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

  defp check_count!(count, wanted, unit, shape, type),
    do: expected!("#{wanted} #{unit} for #{Type.describe(type, shape)}", count)
end
