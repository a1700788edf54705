defmodule ExCubecl.Production.MemoryTest do
  # Each figure is of a fresh VM. `make soak` runs the long forms.
  use ExUnit.Case, async: true

  alias ExCubecl.{Peer, TestDevices}
  alias ExCubecl.Production.Memory

  @moduletag :unix
  @moduletag timeout: :infinity

  for device <- TestDevices.all(), soak <- [false, true] do
    describe "on #{inspect(device)}#{if soak, do: ", at length"}" do
      @describetag device: device, long?: soak
      if soak, do: @describetag(:soak)

      test "a process with a large heap drops its tensors", %{device: device} = context do
        for {mode, lifetime} <- [eager: 0, jit: 0, eager: 4] do
          figures = measure(context, :churn, [device, mode, count(context, 60, 1000), lifetime])
          assert figures.peak < 500
        end
      end

      test "an idle server leaves little behind, and the pool drains",
           %{device: device} = context do
        figures = measure(context, :churn_and_idle, [device, count(context, 60, 1000)])
        assert figures.peak < 500 and figures.live < 200 and figures.drained?
      end

      test "closures that capture 16 MB leave the caches bounded", %{device: device} = context do
        figures = measure(context, :large_closures, [device, count(context, 25, 1000)])
        assert Enum.max(figures.entries) <= 4
        assert figures.peak < 600
      end

      test "a training loop's memory is flat", %{device: device} = context do
        figures = measure(context, :train, [device, count(context, 400, 4000)])
        assert figures.last_loss < figures.first_loss / 2
        assert Enum.max(figures.halves) < 80
      end
    end
  end

  for soak <- [false, true] do
    if soak, do: @tag(:soak)
    @tag long?: soak
    test "many closures and shapes leave the caches bounded#{if soak, do: ", at length"}",
         context do
      figures = measure(context, :many_programs, [:cpu, count(context, 3000, 100_000)])
      assert Enum.max(figures.entries) <= 4096
      assert figures.peak < 300
    end
  end

  test "a tensor that keeps growing leaves the pool no larger than what was live" do
    figures = Peer.run(Memory, :append, [384])
    assert figures.pooled < figures.live + 32 * 2 ** 20
  end

  for type <- [:f32, :bf16, :s8] do
    test "#{type} weights are held once, after any number of calls, and go with their tensors" do
      figures = Peer.run(Memory, :held_weights, [unquote(type)])
      assert Enum.uniq(figures.after_calls) == [figures.loaded]
      assert figures.freed < 100
    end
  end

  for device <- ExCubecl.TestDevices.all(), device != :cpu do
    test "a GPU's copies of host tensors are counted apart, and go with them" do
      figures = Peer.run(Memory, :cached_weights, [unquote(device)])
      assert figures == %{calls: [0, 2 ** 20, 2 ** 20], freed: 0}
    end
  end

  defp count(context, short, long), do: if(context.long?, do: long, else: short)

  defp measure(context, scenario, arguments) do
    figures = Peer.run(Memory, scenario, arguments)

    if context.long?,
      do: IO.puts("#{scenario} #{inspect(arguments)}: #{inspect(figures, charlists: :as_lists)}")

    figures
  end
end
