defmodule ExCubecl.Profile do
  @moduledoc """
  The time and bytes of each kernel in one run. It prints as a table, slowest first.

  `:kernels` has the entries of `ExCubecl.Explanation`, in the program's order, each with how many
  `:calls` it had and their `:nanoseconds` in all. A profiled run waits for the GPU after each
  kernel, so it is slower than a plain one.
  """

  alias ExCubecl.{Explanation, Format}

  @enforce_keys [:kernels, :nanoseconds, :events]
  defstruct @enforce_keys

  @typedoc "`:events` has the step, start and duration, in nanoseconds, of the first 100,000 launches."
  @type t :: %__MODULE__{
          kernels: [map()],
          nanoseconds: non_neg_integer(),
          events: [{non_neg_integer(), non_neg_integer(), non_neg_integer()}]
        }

  @doc false
  @spec new(Explanation.t(), %{totals: list(), events: list()}) :: t()
  def new(%Explanation{kernels: kernels}, %{totals: totals, events: events}) do
    totals = List.to_tuple(totals)

    kernels =
      for kernel <- kernels do
        {calls, nanoseconds} = elem(totals, kernel.step)
        Map.merge(kernel, %{calls: calls, nanoseconds: nanoseconds})
      end

    total = kernels |> Enum.map(& &1.nanoseconds) |> Enum.sum()
    %__MODULE__{kernels: kernels, nanoseconds: total, events: events}
  end

  @doc "Writes the launches in the Trace Event format, which Perfetto opens, with a track for each device."
  @spec write_trace(t(), Path.t()) :: :ok
  def write_trace(%__MODULE__{kernels: kernels, events: events}, path) do
    tracks = kernels |> Enum.map(& &1.device) |> Enum.uniq() |> Enum.with_index(2) |> Map.new()

    by_step =
      for {kernel, index} <- Enum.with_index(kernels), into: %{} do
        details = %{ops: Format.tally(kernel.ops), bytes: kernel.bytes, boundary: kernel.boundary}
        name = "#{Explanation.title(kernel, index)}: #{details.ops}"
        {kernel.step, %{ph: "X", pid: 1, tid: tracks[kernel.device], name: name, args: details}}
      end

    names =
      for {device, tid} <- tracks do
        %{
          ph: "M",
          pid: 1,
          tid: tid,
          name: "thread_name",
          args: %{name: "#{Format.device(device)} kernels"}
        }
      end

    slices =
      for {step, start, duration} <- events do
        Map.merge(by_step[step], %{ts: start / 1000, dur: duration / 1000})
      end

    process = %{ph: "M", pid: 1, name: "process_name", args: %{name: "ExCubecl"}}
    File.write!(path, :json.encode(%{traceEvents: [process | names] ++ slices}))
  end

  defimpl String.Chars do
    def to_string(%{kernels: kernels, nanoseconds: total}) do
      rows =
        kernels
        |> Enum.with_index()
        |> Enum.sort_by(fn {kernel, _index} -> -kernel.nanoseconds end)
        |> Enum.map(fn {kernel, index} -> row(kernel, index, total) end)

      Format.table(
        [~w(kernel calls time share bytes ops) | rows] ++
          [["total", "", Format.nanoseconds(total), "", "", ""]],
        [:left, :right, :right, :right, :right, :left]
      )
    end

    defp row(kernel, index, total) do
      [
        Explanation.title(kernel, index),
        Integer.to_string(kernel.calls),
        Format.nanoseconds(kernel.nanoseconds),
        "#{round(100 * kernel.nanoseconds / max(total, 1))}%",
        Format.bytes(kernel.bytes * kernel.calls),
        Format.tally(kernel.ops)
      ]
    end
  end

  defimpl Inspect do
    def inspect(profile, _opts), do: Format.inspected(@for, Kernel.to_string(profile))
  end
end
