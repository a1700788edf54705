defmodule ExCubecl.Test.GpuCase do
  @moduledoc """
  A test case that is tagged `:gpu`, and fails if a kernel is left to the CPU, unless "f64" is in both
  the reason and the test's name.
  """

  use ExUnit.CaseTemplate

  using do
    quote do
      @moduletag :gpu
      @moduletag :capture_log
      @moduletag timeout: :timer.minutes(5)
    end
  end

  setup %{test: name} do
    {:ok, reasons} = Agent.start(fn -> [] end)
    :telemetry.attach(reasons, [:ex_cubecl, :fallback], &__MODULE__.note/4, {self(), reasons})

    on_exit(fn ->
      :telemetry.detach(reasons)
      noted = Agent.get(reasons, & &1)
      Agent.stop(reasons)
      assert Enum.reject(noted, &(&1 =~ "f64" and "#{name}" =~ "f64")) == []
    end)
  end

  @doc false
  @spec note(list(), map(), map(), {pid(), pid()}) :: :ok
  def note(_event, _measurements, %{reason: reason}, {test, reasons}),
    do: if(self() == test, do: Agent.update(reasons, &[reason | &1]), else: :ok)
end
