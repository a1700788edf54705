defmodule ExCubecl.Storage do
  @moduledoc false
  # A flat run of stored elements on a device, as a reference that the garbage collector frees.
  #
  # Complex numbers are pairs of reals, and sub-byte integers take a byte each. Several references
  # may share memory, and each is deallocated on its own. One from another node is read there.

  alias ExCubecl.{Device, Error, Native, Pressure}

  @type t :: reference()
  @type dtype :: atom()

  @fetch_timeout :timer.minutes(1)

  @spec from_binary(binary(), dtype(), Device.t()) :: t()
  def from_binary(binary, dtype, device) do
    Pressure.expect(byte_size(binary))
    Native.await(Native.storage_from_binary(binary, dtype, device))
  end

  @doc "The bytes from `offset` on, up to `size` of them. A large result shares the memory."
  @spec to_binary(t(), non_neg_integer(), non_neg_integer() | nil) :: binary()
  def to_binary(storage, offset \\ 0, size \\ nil)

  def to_binary(storage, offset, size) when node(storage) == node() do
    binary = Native.await(Native.storage_to_binary(storage, offset, size))
    Pressure.expect(byte_size(binary))
    binary
  end

  def to_binary(storage, offset, size), do: remotely(storage, :to_binary, [offset, size])

  @doc """
  A program's argument for which a GPU keeps no copy after the run. It is a binary over the same
  memory, which the GPU cannot know again.
  """
  @spec transient(t()) :: binary() | t()
  def transient(storage) when node(storage) == node(),
    do: Native.await(Native.storage_to_binary(storage, 0, nil))

  def transient(storage), do: storage

  @doc "A new reference to the same elements on `device`, sharing memory where it can."
  @spec copy(t(), Device.t()) :: t()
  def copy(storage, device) when node(storage) == node() do
    {_dtype, size, from} = info(storage)
    if from != device, do: Pressure.expect(size)
    Native.await(Native.storage_copy(storage, device))
  end

  def copy(storage, device) do
    {dtype, _size, _device} = info(storage)
    from_binary(to_binary(storage), dtype, device)
  end

  @doc "As `copy/2`, on the device that it is on, or on the CPU if that is another node's."
  @spec share(t()) :: t()
  def share(storage) when node(storage) == node(), do: Native.storage_copy(storage, nil)
  def share(storage), do: copy(storage, :cpu)

  @spec deallocate(t()) :: :ok | :already_deallocated
  def deallocate(storage) when node(storage) == node(), do: Native.storage_deallocate(storage)
  def deallocate(storage), do: remotely(storage, :deallocate, [])

  @doc "Its element type, its size in bytes and its device."
  @spec info(t()) :: {dtype(), non_neg_integer(), Device.t()}
  def info(storage) when node(storage) == node(), do: Native.storage_info(storage)
  def info(storage), do: remotely(storage, :info, [])

  @spec device(t()) :: Device.t()
  def device(storage), do: elem(info(storage), 2)

  @doc "The address and size of host memory that lives as long as the reference, and may be written."
  @spec to_pointer(t()) :: {non_neg_integer(), non_neg_integer()}
  def to_pointer(storage), do: Native.storage_to_pointer(storage)

  @doc "Reads memory that the caller owns, and must keep valid as long as the reference."
  @spec from_pointer(non_neg_integer(), non_neg_integer(), dtype()) :: t()
  def from_pointer(address, size, dtype), do: Native.storage_from_pointer(address, size, dtype)

  defp remotely(storage, function, arguments) do
    :erpc.call(node(storage), __MODULE__, function, [storage | arguments], @fetch_timeout)
  catch
    :error, {:exception, %Error{message: message}, _stacktrace} -> unreachable!(storage, message)
    :error, reason -> unreachable!(storage, inspect(reason))
  end

  @spec unreachable!(t(), String.t()) :: no_return()
  defp unreachable!(storage, cause) do
    raise Error,
      reason: :unreachable,
      message:
        "cannot fetch a tensor from node #{inspect(node(storage))}, where its data is. Call " <>
          "Nx.backend_copy(tensor, Nx.BinaryBackend) before sending it. The cause: #{cause}"
  end
end
