defmodule ExCubecl do
  @moduledoc """
  An `Nx.Defn` compiler that fuses a function into a few kernels, and runs them on a CPU or a GPU.

      Nx.Defn.jit(fun, compiler: ExCubecl)

  `ExCubecl.Backend` runs eager operations the same way.

  ## Options

    * `:device` - `:cpu`, `:gpu` or `{:gpu, index}`. See `ExCubecl.Device`.
    * `:optimize` - `false` turns rewriting and fusion off, for comparison.

  ## Configuration

  | Key of `:ex_cubecl` | Default | Meaning |
  |---|---|---|
  | `:device` | `:cpu` | The device when a call names none |
  | `:threads` | the cores that the OS or container allows | CPU threads, read at start |
  | `:gpu` | `true` | `false` builds without GPU support, read when compiling |
  """

  alias ExCubecl.{Device, Native}

  @typedoc "An element type, as Nx writes it."
  @type type :: {:s | :u | :f | :bf | :c | :f8_e4m3fn, pos_integer()}

  @typedoc "See `stats/0`."
  @type stats :: %{
          memory: %{Device.t() => %{live_bytes: integer(), pooled_bytes: integer()}},
          cache: %{entries: integer(), bytes: integer(), hits: integer(), misses: integer()}
        }

  @doc "Whether the native library is loaded."
  @spec available?() :: boolean()
  def available?, do: Code.ensure_loaded?(Native) and Native.loaded?()

  @doc "Describes the default device."
  @spec device_info() :: Device.info()
  def device_info, do: Device.info(Device.resolve([]))

  @doc "Describes every device: the CPU, then each GPU in the order of its index."
  @spec devices() :: [Device.info()]
  def devices, do: Enum.map(Device.all(), &Device.info/1)

  @doc """
  The element types that every device accepts.

      iex> length(ExCubecl.supported_types())
      20
  """
  @spec supported_types() :: [type(), ...]
  def supported_types do
    integers = for kind <- [:s, :u], bits <- [2, 4, 8, 16, 32, 64], do: {kind, bits}
    integers ++ [f: 8, f8_e4m3fn: 8, f: 16, bf: 16, f: 32, f: 64, c: 64, c: 128]
  end

  @doc """
  Memory and cache figures for this node.

  `:memory` has an entry for the CPU and for each GPU in use. `:live_bytes` counts tensors, packed
  weights and running programs, and `:pooled_bytes` what is kept for reuse. `:cache` describes the
  cache from graphs to programs, which a repeated call of a function does not reach.
  """
  @spec stats() :: stats()
  def stats, do: Native.stats()

  if Code.ensure_loaded?(Nx) do
  end
end
