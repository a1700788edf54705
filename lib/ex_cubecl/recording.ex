defmodule ExCubecl.Recording do
  @moduledoc """
  A traced function in a file, which compiles and runs without Nx.

  A recording holds the graph before any optimisation, so it suits tests, bug reports and
  benchmarks of the compiler. Only the version of ExCubecl that wrote it is sure to read it; to
  deploy a function, export it instead.

      program = ExCubecl.Recording.load("gelu.graph")
      [result] = ExCubecl.Recording.run(program, [<<1.0::float-32-native>>])
      IO.puts(ExCubecl.Program.explain(program))
  """

  alias ExCubecl.{Device, Native, Program, Storage}

  @doc "The recording of the graph that a program was compiled from."
  @spec encode(Program.t()) :: binary()
  def encode(%Program{ref: ref}), do: Native.program_record(ref)

  @doc "Writes `encode/1` to a file."
  @spec write(Program.t(), Path.t()) :: :ok
  def write(program, path), do: File.write!(path, encode(program))

  if Code.ensure_loaded?(Nx) do
    @doc "Traces `fun` and writes it. Each tensor or template of `args` is an input, in order."
    @spec record(function(), list(), Path.t()) :: :ok
    def record(fun, args, path), do: write(ExCubecl.Defn.program(fun, args, device: :cpu), path)
  end

  @doc "Compiles a recording. Takes the options `:device`, `:optimize` and `:precision`."
  @spec decode(binary(), keyword()) :: Program.t()
  def decode(recording, opts \\ []) do
    device = Device.resolve(opts)
    optimize? = Keyword.get(opts, :optimize, true)
    precision = Program.precision(opts)
    Program.build(device, fn -> Native.program_load(recording, device, optimize?, precision) end)
  end

  @doc "Reads a file for `decode/2`."
  @spec load(Path.t(), keyword()) :: Program.t()
  def load(path, opts \\ []), do: decode(File.read!(path), opts)

  @doc "Runs a program on native-endian binaries, as `ExCubecl.Program.signature/1` describes them."
  @spec run(Program.t(), [binary()]) :: [binary()]
  def run(program, inputs), do: Enum.map(Program.run(program, inputs), &Storage.to_binary/1)
end
