Code.require_file("../../examples/support/op_table.exs", __DIR__)

defmodule ExCubecl.NIFTest do
  # These set the default device.
  use ExUnit.Case, async: false

  alias Examples.OpTable
  alias ExCubecl.NIF

  doctest NIF

  test "the table has every function" do
    called = for {name, arguments, _expected} <- OpTable.rows(), do: {name, length(arguments)}
    assert Enum.sort(Enum.uniq(called)) == Enum.sort(NIF.__info__(:functions))
  end

  for device <- ExCubecl.TestDevices.all() do
    test "every function agrees with the reference on #{inspect(device)}" do
      on_exit(fn -> Application.delete_env(:ex_cubecl, :device) end)
      Application.put_env(:ex_cubecl, :device, unquote(device))
      for row <- OpTable.rows(), do: assert(OpTable.check!(row) == :ok)
    end
  end

  test "a bad argument is an error in every function" do
    for {name, arity} <- NIF.__info__(:functions),
        arity > 0,
        bad <- [make_ref(), "bad", [:bad]] do
      assert {:error, <<_message::binary>>} = apply(NIF, name, List.duplicate(bad, arity))
    end
  end

  test "errors are Nx's own" do
    {{:ok, two}, {:ok, three}} = {NIF.iota_tensor([2], "f32", 0), NIF.iota_tensor([3], "f32", 0)}
    assert {:error, "cannot broadcast" <> _} = NIF.add(two, three)
    assert {:error, "cannot reshape" <> _} = NIF.new_tensor(<<0::64>>, [3], "f32")
  end

  test "a deallocated tensor is an error, and a reshape of it lives on" do
    {:ok, x} = NIF.iota_tensor([4], "u8", 0)
    {:ok, square} = NIF.reshape_tensor(x, [2, 2])
    assert NIF.deallocate_tensor(x) == :ok
    assert NIF.negate(x) == {:error, "the buffer has been freed"}
    assert NIF.read_tensor(square) == {:ok, <<0, 1, 2, 3>>}
  end
end
