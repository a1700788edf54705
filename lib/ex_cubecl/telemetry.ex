defmodule ExCubecl.Telemetry do
  @moduledoc """
  The `:telemetry` events that ExCubecl emits, each in the calling process.

  Durations are in `:native` time units.

  | Event | When | Measurements | Metadata |
  |---|---|---|---|
  | `[:ex_cubecl, :compile]` | A function was traced, and its program found or compiled | `:duration`, `:kernels` | `:function`, `:changes`, `:device`, `:cached` |
  | `[:ex_cubecl, :cache_miss]` | Its graph was new, and had to be compiled | `:duration`, `:kernels` | `:function`, `:changes`, `:device` |
  | `[:ex_cubecl, :fallback]` | A kernel of a program for a GPU was placed on the CPU | `:count` | `:function`, `:device`, `:kind`, `:reason` |
  | `[:ex_cubecl, :run]` | A program ran to its end | `:duration` | `:function`, `:device` |

  `:function` is a name such as `"MyApp.Model.predict/2"` or `"eager add"`. It is `nil` for a named
  kernel, a pipeline, a recording or an exported file.

  `:changes` says what differed from the function's last compile, in sentences such as
  `"input_ids went from s32[1, 12] to s32[1, 13]"`. It is empty for a first compile, and for an eager op.
  """

  @doc false
  @spec emit(atom(), map(), map()) :: :ok
  if Code.ensure_loaded?(:telemetry) do
    def emit(event, measurements, metadata),
      do: :telemetry.execute([:ex_cubecl, event], measurements, metadata)
  else
    def emit(_event, _measurements, _metadata), do: :ok
  end
end
