defmodule ExCubecl.Production.LimitsTest do
  use ExUnit.Case, async: true

  alias ExCubecl.{Peer, TestDevices}
  alias ExCubecl.Production.Limits

  @moduletag timeout: :timer.minutes(10)

  for device <- TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag device: device

      @tag :linux
      test "what is too large raises, under a cap on memory", %{device: device} do
        assert Peer.run(Limits, :too_large, [device], memory_cap: 3 * 2 ** 30) == %{
                 terabyte: :invalid,
                 eager: :out_of_memory,
                 result: :out_of_memory,
                 temporary: :out_of_memory,
                 overflow: :invalid,
                 huge_axis: :invalid,
                 nesting: :invalid,
                 small: :ok
               }
      end

      test "a chain of 200,000 ops", %{device: device} do
        assert Limits.chain(device, 200_000) == [200_001, 400_002]
      end

      test "5,000 arguments and results", %{device: device} do
        assert Limits.arguments(device, 5000) == {[12_502_500], -12_502_500}
      end

      test "100 nested loops", %{device: device} do
        assert Limits.nested(device, 100) == 100
      end
    end
  end
end
