defmodule ExCubecl.Telemetry do
  @moduledoc """
  The `:telemetry` events that ExCubecl emits, each in the calling process.

  Durations are in `:native` time units.

  | Event | When | Measurements | Metadata |
  |---|---|---|---|
  | `[:ex_cubecl, :compile]` | A function was traced, and its program found or compiled | `:duration`, `:kernels` | `:device`, `:cached` |
  | `[:ex_cubecl, :cache_miss]` | Its graph was new, and had to be compiled | `:duration`, `:kernels` | `:device` |
  | `[:ex_cubecl, :fallback]` | A kernel of a program for a GPU was placed on the CPU | `:count` | `:device`, `:kind`, `:reason` |
  | `[:ex_cubecl, :run]` | A program ran to its end | `:duration` | `:device` |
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
