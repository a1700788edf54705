defmodule ExCubecl.BridgeTest do
  # One test counts the node's memory.
  use ExUnit.Case, async: false

  test "every type goes to a buffer and back, from either backend" do
    for type <- ExCubecl.supported_types(), backend <- [ExCubecl.Backend, Nx.BinaryBackend] do
      tensor = Nx.tensor([[0, 1, 1], [1, 0, 1]], type: type, backend: backend)
      assert {:ok, buffer} = ExCubecl.from_tensor(tensor)
      assert ExCubecl.dtype(buffer) == {:ok, Nx.Type.to_string(type)}
      assert {:ok, %{type: ^type, shape: {2, 3}} = again} = ExCubecl.to_tensor(buffer)
      assert Nx.to_binary(again) == Nx.to_binary(tensor)
    end
  end

  for device <- ExCubecl.TestDevices.all() do
    test "tensors do not change with their buffer on #{inspect(device)}" do
      source = Nx.tensor([1.0, 2.0], backend: {ExCubecl.Backend, device: unquote(device)})
      {:ok, buffer} = ExCubecl.from_tensor(source)
      {:ok, before} = ExCubecl.to_tensor(buffer)
      {:ok, _id} = ExCubecl.submit("elementwise_add", [buffer, buffer], buffer)
      {:ok, later} = ExCubecl.to_tensor(buffer)

      assert Enum.map([source, before, later], &Nx.to_list/1) == [
               [1.0, 2.0],
               [1.0, 2.0],
               [2.0, 4.0]
             ]

      assert later.data.device == unquote(device)

      Enum.each([source, later], &Nx.backend_deallocate/1)
      assert ExCubecl.read(buffer) == {:ok, <<2.0::native-float-32, 4.0::native-float-32>>}
    end
  end

  test "neither way copies" do
    tensor = Nx.iota({1_000_000}, backend: {ExCubecl.Backend, device: :cpu})
    before = ExCubecl.stats().memory.cpu.live_bytes
    {:ok, buffer} = ExCubecl.from_tensor(tensor)
    {:ok, again} = ExCubecl.to_tensor(buffer)
    assert ExCubecl.stats().memory.cpu.live_bytes <= before
    assert Nx.to_binary(again) == Nx.to_binary(tensor)
  end

  test "anything else is an error" do
    assert {:error, "expected a tensor" <> _} = ExCubecl.from_tensor([1, 2])

    assert {:error, "cannot perform operations on a Nx.TemplateBackend" <> _} =
             ExCubecl.from_tensor(Nx.template({2}, :f32))

    assert {:error, "expected a buffer" <> _} = ExCubecl.to_tensor(make_ref())
  end
end
