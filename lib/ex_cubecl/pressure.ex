defmodule ExCubecl.Pressure do
  @moduledoc false
  # Makes a process collect garbage in step with the native memory that it is handed.
  #
  # The collector sees only the few words of a reference, so a process with a large heap could drop
  # gigabytes of tensors between two collections. Collecting just before an allocation also lets
  # that allocation reuse memory that is still in the CPU's cache.

  require Record

  alias ExCubecl.Native

  # The bytes between minor collections. The least is about the size of an L2 cache.
  @least_allowance 1024 * 1024
  @most_allowance 64 * 1024 * 1024

  # Kernels write about 10 bytes a nanosecond, so this keeps collecting under 2% of the time.
  @allowance_per_nanosecond 500

  # Tensors that outlived two minor collections need a major one. It comes when the node's live
  # bytes have grown by this much, or by half if that is more.
  @least_growth 128 * 1024 * 1024

  # Smaller tensors weigh about as much as the terms around them, which the collector does see.
  @negligible 256

  Record.defrecordp(:account, recent: 0, allowance: @least_allowance, since_major: 0, floor: nil)

  @doc "Called before the process is handed this many bytes."
  @spec expect(non_neg_integer()) :: :ok
  def expect(bytes) when bytes <= @negligible, do: :ok

  def expect(bytes) do
    account(recent: recent, allowance: allowance) = account = Process.get(__MODULE__, account())
    account = if recent >= allowance, do: collect(account), else: account
    Process.put(__MODULE__, account(account, recent: account(account, :recent) + bytes))
    :ok
  end

  defp collect(account(recent: recent, allowance: last, since_major: since_major, floor: floor)) do
    nanoseconds = sweep(:minor)

    # It at most doubles, so that one interrupted collection does not let garbage pile up.
    most = min(2 * last, @most_allowance)
    allowance = (nanoseconds * @allowance_per_nanosecond) |> max(@least_allowance) |> min(most)

    live = Native.live_bytes()
    floor = min(floor || live, live)
    since_major = since_major + recent

    if min(live - floor, since_major) > max(@least_growth, div(floor, 2)) do
      sweep(:major)
      account(allowance: allowance, floor: Native.live_bytes())
    else
      account(allowance: allowance, since_major: since_major, floor: floor)
    end
  end

  defp sweep(type) do
    started = System.monotonic_time(:nanosecond)
    :erlang.garbage_collect(self(), type: type)
    nanoseconds = System.monotonic_time(:nanosecond) - started
    # The scheduler runs the destructors between processes.
    :erlang.yield()
    nanoseconds
  end
end
