defmodule ExCubecl.StorageTest do
  use ExUnit.Case, async: true

  import ExCubecl.Programs

  alias ExCubecl.{Error, Program, Storage, TestDevices}

  for device <- TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag device: device

      test "bytes come back whole or in part, at every size", %{device: device} do
        for size <- [0, 4, 100, 8192, 3_000_000], dtype <- [:u8, :s16, :u32] do
          bytes = :rand.bytes(size)
          storage = Storage.from_binary(bytes, dtype, device)
          assert Storage.info(storage) == {dtype, size, device}
          assert Storage.to_binary(storage) == bytes
          assert Storage.to_binary(storage, 2, 9000) == binary_slice(bytes, 2, 9000)
          assert Storage.to_binary(storage, size + 1, 1) == ""
        end
      end

      test "deallocating spares copies and lent binaries", %{device: device} do
        bytes = :rand.bytes(100_000)
        storage = Storage.from_binary(bytes, :u8, device)

        {shared, copy, lent} =
          {Storage.share(storage), Storage.copy(storage, :cpu), Storage.to_binary(storage)}

        assert Storage.deallocate(storage) == :ok
        assert Storage.deallocate(storage) == :already_deallocated
        assert %Error{reason: :deallocated} = catch_error(Storage.to_binary(storage))
        assert [Storage.to_binary(shared), Storage.to_binary(copy), lent] == [bytes, bytes, bytes]
      end
    end
  end

  test "bytes that are not whole elements are refused" do
    assert_raise Error, ~r/is 4 bytes, not 5/, fn -> Storage.from_binary("abcde", :f32, :cpu) end
  end

  test "a pointer is read where it is, and results do not refer to it" do
    storage = Storage.from_binary(floats([1, 2]), :f32, :cpu)
    {address, 8} = Storage.to_pointer(storage)
    assert Storage.to_pointer(storage) == {address, 8}
    alias = Storage.from_pointer(address, 8, :f32)
    [result] = Program.run(compile(identity(2)), [alias])

    assert Storage.to_pointer(alias) == {address, 8}
    assert Storage.to_pointer(result) != {address, 8}
    assert Storage.to_binary(result) == Storage.to_binary(storage)
  end

  test "an address that cannot be right is refused" do
    assert_raise Error, ~r/cannot be memory/, fn -> Storage.from_pointer(0, 4, :f32) end
    assert_raise Error, ~r/cannot be memory/, fn -> Storage.from_pointer(2 ** 64 - 4, 8, :f32) end
    storage = Storage.from_binary(floats([1, 2]), :f32, :cpu)
    {address, 8} = Storage.to_pointer(storage)
    assert_raise Error, ~r/not aligned/, fn -> Storage.from_pointer(address + 1, 4, :f32) end
    assert Storage.deallocate(storage) == :ok
  end

  test "a reference that is not a tensor's says what to do" do
    assert_raise Error, ~r/Nx.serialize/, fn -> Storage.to_binary(make_ref()) end
  end
end
