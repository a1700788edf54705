defmodule ExCubecl.Production.ConcurrencyTest do
  use ExUnit.Case, async: true

  alias ExCubecl.{Backend, Error, TestDevices}
  alias ExCubecl.Production.Workloads

  @moduletag timeout: :timer.minutes(5)

  for device <- TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag device: device

      test "200 processes share a function and tensors that others free or donate", %{
        device: device
      } do
        increment = ExCubecl.jit(&Workloads.increment/1, device: device)

        tensors =
          for n <- 0..19, do: {n, Nx.tensor([n, n, n], backend: {Backend, device: device})}

        {doomed, _kept} = Enum.split(tensors, 10)

        user = fn _ ->
          for {n, tensor} <- Enum.shuffle(tensors) do
            with {:ok, result} <- attempt(fn -> increment.(tensor) end) do
              assert Nx.to_list(result) == [n + 1, n + 1, n + 1]
              :ok
            end
            |> then(&{n, &1})
          end
        end

        destroyer = Task.async(fn -> Enum.each(doomed, &destroy(&1, increment)) end)
        outcomes = 1..200 |> concurrently(user) |> Enum.concat()
        Task.await(destroyer, :infinity)

        assert Enum.all?(outcomes, fn {n, outcome} -> outcome == :ok or n < 10 end)

        for {_n, tensor} <- doomed,
            do: assert(attempt(fn -> increment.(tensor) end) == :deallocated)
      end

      test "a callback may raise, exit or call Nx", %{device: device} do
        call = fn callback ->
          ask =
            &Nx.runtime_call(Nx.to_template(&1), Nx.add(&1, 1), [], fn x, _opts ->
              callback.(x)
            end)

          ExCubecl.jit_apply(ask, [Nx.tensor([1, 2])], device: device)
        end

        assert_raise RuntimeError, "inside", fn -> call.(fn _x -> raise "inside" end) end
        assert catch_exit(call.(fn _x -> exit(:inside) end)) == :inside
        nested = ExCubecl.jit(&Workloads.affine/1, device: device)
        assert Nx.to_list(call.(&nested.(Nx.negate(&1)))) == [-3, -5]
      end
    end
  end

  test "concurrent first calls trace and compile once" do
    {test, unique} = {self(), :rand.uniform(2 ** 30)}

    traced = fn x ->
      send(test, :traced)
      Process.sleep(20)
      Nx.add(x, unique)
    end

    results = concurrently(1..50, &Nx.to_number(ExCubecl.jit_apply(traced, [&1])))
    assert results == Enum.map(1..50, &(&1 + unique))
    assert_received :traced
    refute_received :traced
  end

  defp destroy({n, tensor}, increment) do
    Process.sleep(2)

    if rem(n, 2) == 0 and function_exported?(Nx, :donatable, 1) do
      donated = Map.put(tensor, :donatable?, true)
      assert Nx.to_list(increment.(donated)) == [n + 1, n + 1, n + 1]
    else
      Nx.backend_deallocate(tensor)
    end
  end

  defp attempt(work) do
    {:ok, work.()}
  rescue
    error in Error -> error.reason
  end

  defp concurrently(items, work),
    do: items |> Enum.map(&Task.async(fn -> work.(&1) end)) |> Task.await_many(:infinity)
end
