defmodule ExCubecl.Watch do
  @moduledoc false
  # Observations of the running VM.

  @doc "Waits until the condition holds, and gives false if it does not within half a minute."
  @spec eventually((-> boolean()), non_neg_integer()) :: boolean()
  def eventually(condition, tries \\ 30_000) do
    condition.() or (tries > 0 and Process.sleep(1) == :ok and eventually(condition, tries - 1))
  end

  @spec live_bytes() :: non_neg_integer()
  def live_bytes, do: memory(:live_bytes)

  @spec pooled_bytes() :: non_neg_integer()
  def pooled_bytes, do: memory(:pooled_bytes)

  @doc "The memory that the OS has given the VM, in megabytes."
  @spec resident() :: non_neg_integer()
  def resident, do: status("VmRSS") || resident_from_ps()

  @doc "The most that `resident/0` has been, where the OS keeps that."
  @spec peak_resident() :: non_neg_integer()
  def peak_resident, do: status("VmHWM") || resident_from_ps()

  @doc "Whether any of the function's work is done on a dirty scheduler."
  @spec goes_dirty?((-> term())) :: boolean()
  def goes_dirty?(work) do
    task = Task.async(fn -> receive(do: (:go -> is_function(work.()))) end)
    session = :trace.session_create(__MODULE__, self(), [])
    :trace.process(session, task.pid, true, [:running, :scheduler_id])
    send(task.pid, :go)
    Task.await(task, :infinity)
    delivery = :trace.delivered(session, :all)
    receive(do: ({:trace_delivered, :all, ^delivery} -> :trace.session_destroy(session)))
    # Every dirty scheduler has the number 0.
    0 in schedulers(task.pid)
  end

  defp schedulers(pid) do
    receive do
      {:trace, ^pid, _in_or_out, _function, scheduler} -> [scheduler | schedulers(pid)]
    after
      0 -> []
    end
  end

  defp memory(figure), do: ExCubecl.stats().memory |> Enum.map(&elem(&1, 1)[figure]) |> Enum.sum()

  defp status(field) do
    case File.read("/proc/self/status") do
      {:ok, text} -> ~r/#{field}:\s+(\d+)/ |> Regex.run(text) |> List.last() |> megabytes()
      {:error, _no_proc} -> nil
    end
  end

  defp resident_from_ps do
    {kilobytes, 0} = System.cmd("ps", ["-o", "rss=", "-p", System.pid()])
    megabytes(String.trim(kilobytes))
  end

  defp megabytes(kilobytes), do: div(String.to_integer(kilobytes) * 1024, 1_000_000)
end
