defmodule ExCubecl.Production.SoakTest do
  # Times are printed, and not asserted, so nothing else should run beside these.
  use ExUnit.Case, async: false

  alias ExCubecl.{Peer, TestDevices}
  alias ExCubecl.Production.{Limits, Soak}

  @moduletag timeout: :infinity

  test "a moment of mixed work gives no wrong value, and leaves no memory behind" do
    assert %{drained?: true} = Peer.run(Soak, :mixed, [TestDevices.all(), 2])
  end

  @tag :soak
  @tag :mixed
  test "so does a long stretch, in flat memory" do
    seconds = 60 * String.to_integer(System.get_env("MINUTES", "20"))
    outcome = Peer.run(Soak, :mixed, [TestDevices.all(), seconds])
    quarters = outcome.resident |> Enum.chunk_every(div(seconds, 4)) |> Enum.map(&median/1)
    report("rounds", outcome.rounds)

    report(
      "MB resident, the median of each quarter and the most",
      {quarters, Enum.max(outcome.resident)}
    )

    assert outcome.drained?
    # The caches fill in the first quarter.
    assert Enum.at(quarters, 3) <= 1.1 * Enum.at(quarters, 1)
  end

  for device <- TestDevices.all() do
    @tag :soak
    @tag :latency
    test "timers keep firing and kills take effect, on #{inspect(device)}" do
      for {scenario, arguments} <- [
            timer_lateness: [:idle],
            timer_lateness: [:busy],
            cancellation: []
          ] do
        arguments = [unquote(device) | arguments]
        assert [median: _, p99: _, max: _] = figures = Peer.run(Soak, scenario, arguments)
        report("#{scenario} #{inspect(arguments)}, µs", figures)
      end
    end
  end

  @tag :soak
  @tag :latency
  test "large functions are right at each size" do
    for part <- [4, 2, 1],
        {scenario, size} <- [
          chain: div(200_000, part),
          arguments: div(5000, part),
          nested: div(100, part)
        ] do
      {time, result} = Peer.run(:timer, :tc, [Limits, scenario, [:cpu, size]])
      total = div(size * (size + 1), 2)

      assert result ==
               [chain: [size + 1, 2 * size + 2], arguments: {[total], -total}, nested: size][
                 scenario
               ]

      report("#{scenario} of #{size}, ms", div(time, 1000))
    end
  end

  defp median(samples), do: Enum.at(Enum.sort(samples), div(length(samples), 2))
  defp report(label, figures), do: IO.puts("#{label}: #{inspect(figures, charlists: :as_lists)}")
end
