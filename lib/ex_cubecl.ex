defmodule ExCubecl do
  @moduledoc """
  An `Nx.Defn` compiler that fuses a function into a few kernels, and runs them on a CPU or a GPU.

      Nx.Defn.jit(fun, compiler: ExCubecl)

  `ExCubecl.Backend` runs eager operations the same way.

  ## Options

    * `:device` - `:cpu`, `:gpu` or `{:gpu, index}`. By default, the GPU that an argument is on, or else
      the CPU. See `ExCubecl.Device`, also for EXLA's `:client` and `:device_id`.
    * `:optimize` - `false` turns rewriting and fusion off, for comparison.
    * `:precision` - `:bf16` lets products, convolutions and attention round their operands to bf16,
      where that is quicker; sums stay in f32. `:int8` also lets a product with quantised weights
      quantise its other operand. `:default`, `:high` and `:highest` are exact, as is no option.
    * `:lazy_transfers` - `:always` keeps no copy of a host tensor on a GPU after the call.
    * `:cache` - `false` traces the function on every call.
    * `:debug` - `true` logs each compile and each run, with its time.

  A name that is nearly one of these raises. Any other is ignored.

  ## Configuration

  | Key of `:ex_cubecl` | Default | Meaning |
  |---|---|---|
  | `:device` | that of the arguments | The device when a call names none |
  | `:recompile_warning` | `true` | `false` drops the warning about a function that keeps compiling |
  | `:threads` | the cores that the OS or container allows | CPU threads, read at start |
  | `:memory_limit` | on Linux, the container's or machine's memory | The most bytes of host tensors, read at start |
  | `:gpu` | `true` | `false` builds without GPU support, read when compiling |
  """

  alias ExCubecl.{Buffer, Command, Device, Native, Pipeline}

  @typedoc "An element type, as Nx writes it."
  @type type :: {:s | :u | :f | :bf | :c | :f8_e4m3fn, pos_integer()}

  @typedoc "What the buffer functions give. They never raise on bad input, but say what they expected."
  @type outcome(value) :: {:ok, value} | {:error, String.t()}
  @type outcome :: :ok | {:error, String.t()}

  @typedoc "The functions of an exported file, by name, each with its arguments."
  @type entries ::
          [{ExCubecl.Export.name(), {function(), list()}}]
          | %{ExCubecl.Export.name() => {function(), list()}}

  @typedoc "See `stats/0`."
  @type stats :: %{
          optional(:traces) => %{entries: integer(), bytes: integer()},
          memory: %{
            Device.t() => %{
              live_bytes: integer(),
              cached_bytes: integer(),
              pooled_bytes: integer()
            }
          },
          cache: %{entries: integer(), bytes: integer(), hits: integer(), misses: integer()},
          shaders_compiled: integer(),
          gpu: %{
            dispatches: integer(),
            submissions: integer(),
            waits: integer(),
            bind_groups: integer()
          }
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
  defdelegate supported_types(), to: ExCubecl.Type, as: :all

  @doc """
  Memory and cache figures for this node.

  `:memory` has an entry for the CPU and for each GPU in use. `:live_bytes` counts tensors and
  running programs. `:cached_bytes` is the part of that which is only a cache: a GPU's copies of host
  tensors, and nothing on the CPU. `:pooled_bytes` is freed memory that is kept for reuse. Both go
  before an allocation fails.

  `:cache` describes the cache from graphs to programs, and `:traces` the one in front of it, from
  closures and eager operations, which is there only with Nx. A hit in either counts in `:hits`, and a
  miss is a compilation.
  `:shaders_compiled` counts those that GPU drivers have been given, and `:gpu` the rest of what
  the host has done for the open GPUs.
  """
  @spec stats() :: stats()
  if Code.ensure_loaded?(Nx) do
    def stats, do: ExCubecl.Cache.add_stats(Native.stats())
  else
    def stats, do: Native.stats()
  end

  @doc """
  Makes a buffer from a list of numbers, which may be nested, or from native-endian bytes.

  Takes the option `:device`. See [Buffers](buffers.md) for this and the functions that follow.

      iex> {:ok, buffer} = ExCubecl.buffer([1, 2, 3, 4], [4], :f32)
      iex> {ExCubecl.shape(buffer), ExCubecl.dtype(buffer), ExCubecl.size(buffer)}
      {{:ok, [4]}, {:ok, "f32"}, {:ok, 16}}
  """
  @spec buffer(Buffer.data(), Buffer.shape(), Buffer.type(), keyword()) :: outcome(Buffer.t())
  defdelegate buffer(data, shape, type, opts \\ []), to: Buffer, as: :new

  @doc "A buffer's shape."
  @spec shape(Buffer.t()) :: outcome([non_neg_integer()])
  defdelegate shape(buffer), to: Buffer

  @doc "The name of a buffer's element type."
  @spec dtype(Buffer.t()) :: outcome(String.t())
  defdelegate dtype(buffer), to: Buffer

  @doc "A buffer's size in bytes."
  @spec size(Buffer.t()) :: outcome(non_neg_integer())
  defdelegate size(buffer), to: Buffer

  @doc "A buffer's bytes, once the commands submitted so far have written it."
  @spec read(Buffer.t()) :: outcome(binary())
  defdelegate read(buffer), to: Buffer

  @doc "Replaces a buffer's contents, after the commands submitted so far have used it."
  @spec write(Buffer.t(), Buffer.data()) :: outcome()
  defdelegate write(buffer, data), to: Buffer

  @doc "Frees a buffer ahead of the garbage collector. Commands and pipelines that have it keep it."
  @spec free(Buffer.t()) :: outcome()
  defdelegate free(buffer), to: Buffer

  @doc "The names of the kernels."
  @spec kernels() :: outcome([String.t()])
  defdelegate kernels(), to: Command

  @doc """
  Runs a named kernel, and returns once `output` holds its result.

      iex> {:ok, buffer} = ExCubecl.buffer([1, 2, 3], [3], :u8)
      iex> {:ok, _id} = ExCubecl.run_kernel("elementwise_mul", [buffer, buffer], buffer)
      iex> ExCubecl.read(buffer)
      {:ok, <<1, 4, 9>>}
  """
  @spec run_kernel(Command.name(), [Buffer.t()], Buffer.t(), Command.params()) ::
          outcome(Command.t())
  defdelegate run_kernel(name, inputs, output, params \\ %{}), to: Command, as: :run

  @doc "As `run_kernel/4`, but returns at once. Commands that share a buffer keep their order."
  @spec submit(Command.name(), [Buffer.t()], Buffer.t(), Command.params()) :: outcome(Command.t())
  defdelegate submit(name, inputs, output, params \\ %{}), to: Command

  @doc "Submits a fence: a command that completes when all earlier ones have finished."
  @spec submit(Command.name()) :: outcome(Command.t())
  defdelegate submit(label), to: Command, as: :fence

  @doc "How far a command has got."
  @spec poll(Command.t()) :: outcome(:pending | :running | :completed | :failed)
  defdelegate poll(id), to: Command

  @doc "Waits for a command without holding a scheduler, and gives its error if it failed."
  @spec wait(Command.t()) :: outcome()
  defdelegate wait(id), to: Command

  @doc "Makes an empty pipeline: a list of stages, whose kernels compile as one fused graph."
  @spec pipeline() :: outcome(Pipeline.t())
  defdelegate pipeline(), to: Pipeline, as: :new

  @doc """
  Checks a stage as `run_kernel/4` would, and appends it.

  In place of a kernel's name it takes a program from `load/2`. Its inputs and outputs are then
  buffers in a list, or in a map by name, and its one parameter is `:entry`.
  """
  @spec pipeline_add(
          Pipeline.t(),
          Command.name() | ExCubecl.Program.t(),
          Pipeline.buffers(),
          Pipeline.buffers(),
          Command.params()
        ) :: outcome()
  defdelegate pipeline_add(pipeline, name, inputs, output, params \\ %{}), to: Pipeline, as: :add

  @doc "Runs a pipeline on its buffers' present contents, and gives an id for each stage."
  @spec pipeline_run(Pipeline.t()) :: outcome([Command.t()])
  defdelegate pipeline_run(pipeline), to: Pipeline, as: :run

  @doc "As `pipeline_run/1`, but returns at once."
  @spec pipeline_submit(Pipeline.t()) :: outcome([Command.t()])
  defdelegate pipeline_submit(pipeline), to: Pipeline, as: :submit

  @doc "What the compiler makes of a pipeline."
  @spec pipeline_explain(Pipeline.t()) :: outcome(ExCubecl.Explanation.t())
  defdelegate pipeline_explain(pipeline), to: Pipeline, as: :explain

  @doc "Frees a pipeline ahead of the garbage collector. A run that was submitted still finishes."
  @spec pipeline_free(Pipeline.t()) :: outcome()
  defdelegate pipeline_free(pipeline), to: Pipeline, as: :free

  @doc "Verifies a file written by `export/4`, and maps its weights. Takes the option `:device`."
  @spec load(Path.t(), keyword()) :: outcome(ExCubecl.Program.t())
  defdelegate load(path, opts \\ []), to: ExCubecl.Export

  @doc "Each entry's inputs and outputs, with their names, types and shapes."
  @spec describe(ExCubecl.Program.t()) :: outcome(ExCubecl.Export.description())
  defdelegate describe(program), to: ExCubecl.Export

  if Code.ensure_loaded?(Nx) do
    @doc """
    Compiles a function to a file that runs with no BEAM. See [Exporting](export.md).

    Templates among `args` become the file's inputs, and tensors are frozen in as weights. Each input
    and output is named by its path in its container, such as `cache.blocks.0.key`. It needs no GPU.

    ## Options

      * `:devices` - the plans to include, among `:cpu` and `:gpu`. By default `[:cpu]`.
      * `:state` - a name or names, such as `"cache"`. The inputs and outputs at and below them are
        those that a `state/1` carries from run to run.
      * `:optimize` and `:precision` - as for `jit/2`.
    """
    @spec export(function(), list(), Path.t(), keyword()) :: outcome()
    defdelegate export(fun, args, path, opts), to: ExCubecl.AheadOfTime

    @doc """
    Compiles several functions, or one at several shapes, to a file with one copy of their weights.

        ExCubecl.export([short: {fun, [params, short]}, long: {fun, [params, long]}], path, opts)

    Takes the options of `export/4`. Given `fun, args, path`, it is `export/4` with no options.
    """
    @spec export(entries(), Path.t(), keyword()) :: outcome()
    @spec export(function(), list(), Path.t()) :: outcome()
    def export(entries, path, opts \\ [])

    def export(fun, args, path) when is_function(fun) or (is_list(args) and is_binary(path)),
      do: export(fun, args, path, [])

    def export(entries, path, opts), do: ExCubecl.AheadOfTime.export_entries(entries, path, opts)

    @doc """
    Runs a program from `load/2` on a map of tensors by name, and gives such a map.

    A value may also be a container, whose tensors are named by their paths. Given a flat list of
    tensors, in the order of `describe/1`, it gives a flat list.

    ## Options

      * `:entry` - which entry to run, if the file has several.
      * `:state` - from `state/1`. It gives the inputs that are state, unless the map has them, and
        keeps the outputs that are, which are then not returned.
    """
    @spec run(ExCubecl.Program.t(), map(), keyword()) :: outcome(%{String.t() => Nx.Tensor.t()})
    @spec run(ExCubecl.Program.t(), [Nx.Tensor.t()], keyword()) :: outcome([Nx.Tensor.t()])
    defdelegate run(program, inputs, opts \\ []), to: ExCubecl.AheadOfTime

    @doc "Zeros for the tensors that a file was exported with as `:state`, for `run/3` to update."
    @spec state(ExCubecl.Program.t()) :: outcome(ExCubecl.State.t())
    defdelegate state(program), to: ExCubecl.State, as: :new

    @doc "A tensor that shares a buffer's present contents, and keeps them when the buffer changes."
    @spec to_tensor(Buffer.t()) :: outcome(Nx.Tensor.t())
    defdelegate to_tensor(buffer), to: ExCubecl.Bridge

    @doc "A buffer that starts with a tensor's contents, shared if it is on `ExCubecl.Backend`."
    @spec from_tensor(Nx.Tensor.t()) :: outcome(Buffer.t())
    defdelegate from_tensor(tensor), to: ExCubecl.Bridge

    @doc """
    Holds each large float matrix of a container in blocks of 8- or 4-bit codes.

    Shapes, types and names stay, so the model does not change, and every Nx function sees the
    values that the blocks decode to. See [Faster and smaller models](quantization.md).

        iex> weights = %{"kernel" => Nx.iota({64, 64}, type: :f32) |> Nx.sin()}
        iex> %{"kernel" => kernel} = ExCubecl.quantize(weights, bits: 8)
        iex> kernel |> Nx.all_close(weights["kernel"], atol: 0.005) |> Nx.to_number()
        1

    A matrix is an f32, f16 or bf16 tensor of two axes, each of 32 or more, and at least 4,096
    elements. One with a NaN, an infinity or a value near its type's limit stays as it is. Tensors
    that are still in a file, as `Safetensors.read!(path, lazy: true)` gives them, are read one at a
    time.

    ## Options

      * `:bits` - `8` or `4`. A table that is named as an embedding or a language model's head
        keeps 8.
      * `:axis` - the axis that products sum over, which blocks should run along. By default it is
        1 for such a table and for PyTorch's `*.weight`, and otherwise 0, as in an Axon kernel.
        The other choice gives the same kind of results, more slowly. With this option, every
        matrix gets `:bits`.
    """
    @spec quantize(container, keyword()) :: container when container: Nx.LazyContainer.t()
    defdelegate quantize(container, opts), to: ExCubecl.Quantizer

    @behaviour Nx.Defn.Compiler

    alias ExCubecl.Outcome

    @doc """
    `Nx.Defn.jit/2` with this compiler.

        iex> ExCubecl.jit(&Nx.add(&1, 1)).(Nx.tensor([1, 2])) |> Nx.to_list()
        [2, 3]
    """
    @spec jit(function(), keyword()) :: function()
    def jit(fun, opts \\ []), do: Nx.Defn.jit(fun, with_compiler(opts))

    @doc "`Nx.Defn.jit_apply/3` with this compiler."
    @spec jit_apply(function(), list(), keyword()) :: Nx.Container.t()
    def jit_apply(fun, args, opts \\ []), do: Nx.Defn.jit_apply(fun, args, with_compiler(opts))

    @doc "`Nx.Defn.compile/3` with this compiler. The result also runs on other nodes."
    @spec compile(function(), list(), keyword()) :: function()
    def compile(fun, templates, opts \\ []),
      do: Nx.Defn.compile(fun, templates, with_compiler(opts))

    @doc """
    Shows how a function compiles for the given tensors or templates, without running it.

    `fun` may be jitted, and its options then stand for any that are not given. One from `compile/3`
    keeps its own.

        iex> explanation = ExCubecl.explain(&Nx.tanh(Nx.add(&1, 1)), [Nx.template({8}, :f32)])
        iex> length(explanation.kernels)
        1
    """
    @spec explain(function(), list(), keyword()) :: ExCubecl.Explanation.t()
    def explain(fun, args, opts \\ []),
      do: ExCubecl.Program.explain(ExCubecl.Defn.program(fun, args, opts))

    @doc """
    Runs a function several times, and gives the median time of each kernel. See
    [Finding what is slow](profiling.md).

    It takes the functions and options that `explain/3` does, and `:runs`. By default there are five, or
    as many as start within ten seconds. Hooks are called in each, and no argument is donated.

        iex> profile = ExCubecl.profile(&Nx.dot/2, [Nx.iota({8, 64}), Nx.iota({64, 32})], runs: 3)
        iex> hd(profile.groups).shapes
        "s32[8, 64] × s32[64, 32]"
    """
    @spec profile(function(), list(), keyword()) :: ExCubecl.Profile.t()
    defdelegate profile(fun, args, opts \\ []), to: ExCubecl.Defn

    @doc """
    Calls `fun`, and profiles every compiled function, eager op and exported file that runs meanwhile,
    in any process of this node.

    With `runs: 3` it calls `fun` three times, and gives medians. The profile's `:result` is what `fun`
    gave the last time.

        iex> task = fn -> Nx.exp(Nx.tensor([0.0], backend: ExCubecl.Backend)) end
        iex> profile = ExCubecl.profile_block(fn -> task |> Task.async() |> Task.await() end)
        iex> {Nx.to_list(profile.result), Enum.any?(profile.functions, &(&1.function == "eager exp"))}
        {[1.0], true}
    """
    @spec profile_block((-> term()), keyword()) :: ExCubecl.Profile.t()
    defdelegate profile_block(fun, opts \\ []), to: ExCubecl.Profile.Recorder, as: :block

    @doc """
    Whether `jit/2` would find the function compiled for these tensors or templates, and these options.

        iex> increment = &Nx.add(&1, 1)
        iex> ExCubecl.jit_apply(increment, [Nx.iota({3})])
        iex> {ExCubecl.cached?(increment, [Nx.iota({3})]), ExCubecl.cached?(increment, [Nx.iota({4})])}
        {true, false}
    """
    @spec cached?(function(), list(), keyword()) :: boolean()
    defdelegate cached?(fun, args, opts \\ []), to: ExCubecl.Defn

    defp with_compiler(opts), do: Keyword.put(Outcome.options!(opts), :compiler, __MODULE__)

    @impl true
    defdelegate __jit__(key, vars, fun, args_list, opts), to: ExCubecl.Defn, as: :jit

    @impl true
    defdelegate __compile__(key, vars, fun, opts), to: ExCubecl.Defn, as: :compile

    @impl true
    def __to_backend__(opts) do
      # Weights that a serving copies there must not leave their GPU, or its calls would too.
      case Device.chosen(opts) do
        nil -> {ExCubecl.Backend, keep_device: true}
        device -> {ExCubecl.Backend, device: device}
      end
    end

    @impl true
    def __partitions_options__(opts) do
      count = Keyword.get(opts, :max_concurrency, 1)

      unless is_integer(count) and count > 0,
        do: Outcome.expected!(":max_concurrency to be a positive integer", count)

      # With no device named, each call still goes to that of its arguments.
      placed =
        if Device.chosen(opts),
          do: for(device <- Device.partitions(opts), do: Keyword.put(opts, :device, device)),
          else: [opts]

      for opts <- placed, _ <- 1..count, do: opts
    end

    @impl true
    @spec __shard_jit__(term(), term(), term(), term(), term(), keyword()) :: no_return()
    def __shard_jit__(_key, _mesh, _vars, _fun, _args_list, _opts),
      do: raise(ArgumentError, "sharding is not supported by ExCubecl")
  end
end
