defmodule ExCubecl.BackendTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values

  alias ExCubecl.{Backend, Error}

  doctest Backend

  defp tensor(data, opts \\ []), do: Nx.tensor(data, [backend: Backend] ++ opts)

  test "has every callback" do
    assert Nx.Backend.behaviour_info(:callbacks) -- Backend.__info__(:functions) == []
  end

  test "stores every type as Nx does" do
    for type <- ExCubecl.supported_types() do
      expected = Nx.tensor([[0, 1, 1, 0], [1, 1, 0, 1]], type: type)
      actual = Nx.backend_copy(expected, Backend)
      assert Nx.to_binary(actual) == Nx.to_binary(expected)
      assert Nx.to_binary(actual, limit: 3) == Nx.to_binary(expected, limit: 3)
      assert Nx.to_binary(tensor(1, type: type)) == Nx.to_binary(Nx.tensor(1, type: type))
    end
  end

  test "makes constants of any shape and value" do
    for {number, type} <- [
          {2 ** 64 - 1, :u64},
          {-1, :u8},
          {1.0e300, :f32},
          {:nan, :f16},
          {:neg_infinity, :bf16},
          {:infinity, :c128},
          {Complex.new(1, -2), :c64}
        ] do
      out = Nx.template({2, 2}, type)

      assert_close(
        Backend.constant(out, number, []),
        Nx.BinaryBackend.constant(out, number, []),
        0.0
      )
    end
  end

  test "takes operands on the binary backend" do
    assert %{data: %Backend{}} = sum = Nx.add(Nx.tensor([1, 2]), tensor([10, 20]))
    assert elements(sum) == [11, 22]
  end

  test "inspects only as much as the limit" do
    assert inspect(Nx.iota({1000}, backend: Backend), limit: 3) ==
             inspect(Nx.iota({1000}), limit: 3)
  end

  test "batches as the binary backend does" do
    for size <- [1, 2, 5], leftover <- [:repeat, :discard] do
      [actual, expected] =
        for backend <- [Backend, Nx.BinaryBackend] do
          Nx.iota({5, 2}, names: [:rows, nil], backend: backend)
          |> Nx.to_batched(size, leftover: leftover)
          |> Enum.map(&inspect/1)
        end

      assert actual == expected
    end
  end

  test "serializes" do
    original = {tensor([1.5, 2.5], names: [:x]), tensor(3, type: :u8)}
    restored = Nx.with_default_backend(Backend, fn -> Nx.deserialize(Nx.serialize(original)) end)
    assert_close(restored, original, 0.0)
  end

  test "deallocates once, and leaves copies and reshapes alive" do
    original = tensor([1, 2])

    others = [
      Nx.backend_copy(original, Backend),
      Nx.reshape(original, {2, 1}),
      ExCubecl.jit(& &1).(original)
    ]

    assert Nx.backend_deallocate(original) == :ok
    assert Nx.backend_deallocate(original) == :already_deallocated
    for other <- others, do: assert(elements(other) == [1, 2])

    for use <- [&Nx.to_binary/1, &Nx.exp/1, &Nx.new_axis(&1, 0), ExCubecl.jit(&Nx.exp/1)],
        do: assert_raise(Error, ~r/deallocated/, fn -> use.(original) end)
  end

  test "a transfer frees the source, unless it is already there" do
    original = tensor([1, 2])
    assert Nx.backend_transfer(original, Backend) == original
    assert Nx.backend_transfer(original) == Nx.tensor([1, 2])
    assert Nx.backend_deallocate(original) == :already_deallocated
  end

  test "a pointer reads the tensor's own memory" do
    original = tensor([[1.0, 2.0], [3.0, 4.0]])
    assert %Nx.Pointer{kind: :local, data_size: 16} = pointer = Nx.to_pointer(original)

    view = Nx.from_pointer(Backend, pointer, :f32, {4}, names: [:x])
    assert_close(Nx.add(view, 1), Nx.tensor([2.0, 3.0, 4.0, 5.0], names: [:x]))
    assert Nx.to_pointer(original) == pointer

    assert_raise ArgumentError, ~r/data_size/, fn ->
      Nx.from_pointer(Backend, pointer, :f32, {5})
    end

    assert_raise ArgumentError, ~r/only :local/, fn -> Nx.to_pointer(original, kind: :ipc) end
  end

  test "rejects an unknown device" do
    assert_raise ArgumentError, ~r/:device/, fn -> Nx.default_backend({Backend, device: :tpu}) end

    assert_raise ArgumentError, ~r/:device/, fn ->
      Nx.iota({1}, backend: {Backend, device: :tpu})
    end
  end

  test "runs eagerly while a function is being traced" do
    fun = &Nx.add(&1, Nx.to_number(Nx.logical_not(Nx.sum(tensor([0, 0])))))
    assert Nx.to_number(ExCubecl.jit(fun).(1)) == 2
  end
end
