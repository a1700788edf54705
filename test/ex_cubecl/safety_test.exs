defmodule ExCubecl.SafetyTest do
  use ExUnit.Case, async: true

  import ExCubecl.Programs

  alias ExCubecl.{Peer, Program, RuntimeScenarios, Storage, TestDevices, Watch}

  @moduletag timeout: :timer.minutes(5)

  for device <- TestDevices.all() do
    test "stats count shared memory once, until its last holder goes, on #{inspect(device)}" do
      assert Peer.run(RuntimeScenarios, :count_bytes, [unquote(device), 2 ** 20]) ==
               [0, 2 ** 20, 2 ** 20, 0]
    end

    test "endless loops let other calls by, and end with their process, on #{inspect(device)}" do
      assert Peer.run(RuntimeScenarios, :kill_endless_loops, [unquote(device), 500_000]) ==
               %{running?: true, answer: 2.0e6, freed?: true}
    end
  end

  test "a full cache keeps what it has just compiled" do
    assert Peer.run(RuntimeScenarios, :compile_when_full, []) == [1, 1]
  end

  test "a long kernel gives its answer from another thread, and leaves no message" do
    assert [result] = Program.run(compile(long_kernel(2 ** 28)), [floats([5])])
    assert Storage.to_binary(result) == floats([5])
    refute_received _message
  end

  test "kernels of minutes hold no dirty scheduler" do
    assert Peer.run(RuntimeScenarios, :overtake_long_kernels, []) ==
             %{waiting?: true, answer: 6.0e5, alive?: true}
  end

  test "the memory limit refuses what would pass it, until memory is freed" do
    sizes = [40_000_000, 40_000_000, 70_000_000]

    assert Peer.run(RuntimeScenarios, :allocate, [sizes], config: [memory_limit: 100_000_000]) ==
             [:ok, :ok, :out_of_memory, :ok]
  end

  test "small work stays on the caller's scheduler, and large work leaves it" do
    for {len, large?} <- [{4, false}, {4_000_000, true}] do
      {bytes, program} = {<<0::size(len * 32)>>, compile(multiply_add(len))}
      storage = Storage.from_binary(bytes, :f32, :cpu)
      assert Watch.goes_dirty?(fn -> Storage.from_binary(bytes, :f32, :cpu) end) == large?
      assert Watch.goes_dirty?(fn -> Program.run(program, [storage, storage]) end) == large?
      refute Watch.goes_dirty?(fn -> byte_size(Storage.to_binary(storage)) end)
      assert Watch.goes_dirty?(fn -> compile(identity(len)) end)
    end
  end

  test "reloading the NIF's module does no harm" do
    assert Peer.run(RuntimeScenarios, :reload_native, []) ==
             %{kept: floats([1]), sums: [2.0e6, 2.0e6, 2.0e6], stale: :unreachable}
  end

  test "malformed terms given to any NIF raise an error that is not an internal one" do
    outcomes = Peer.run(RuntimeScenarios, :fuzz, [100])
    assert Map.keys(outcomes) -- [:ok, :invalid, :deallocated, :unreachable, :device] == []
    assert outcomes.invalid > 1000
  end

  @tag :linux
  test "so do malformed traces" do
    outcomes = Peer.run(RuntimeScenarios, :fuzz_traces, [5000], memory_cap: 4 * 2 ** 30)
    assert Map.keys(outcomes) -- [:out_of_memory] == [:invalid, :ok]
  end
end
