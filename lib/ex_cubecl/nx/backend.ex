defmodule ExCubecl.Backend do
  @moduledoc """
  An `Nx.Backend` whose tensors live in native memory, on a CPU or a GPU.

      iex> tensor = Nx.tensor([1, 2, 3], backend: ExCubecl.Backend)
      iex> tensor |> Nx.multiply(2) |> Nx.to_list()
      [2, 4, 6]

  Each operation is a graph of one node, compiled and cached like any other, so on the CPU an
  elementwise one gives the very bits that it gives under `compiler: ExCubecl`. It runs on a GPU if any
  operand is there, and else on the CPU.

  Its options choose the device, as in `{ExCubecl.Backend, device: :gpu}`. See `ExCubecl.Device`.
  If nothing names one, a copy goes to the CPU, or with `keep_device: true` stays where its original is.

  With `config :ex_cubecl, inspect_device: true`, inspecting a tensor also shows where it is.
  """

  @behaviour Nx.Backend

  # Nx types a tensor's data as a struct with no fields, and the three results of `lu` as one.
  @dialyzer [:no_behaviours, {:nowarn_function, solve: 2}]

  import ExCubecl.Elements, only: [is_narrow_float: 1]

  alias ExCubecl.{
    Cache,
    Device,
    Elements,
    Error,
    Format,
    Ops,
    Program,
    Quantized,
    Storage,
    Type,
    Versions
  }

  alias ExCubecl.Defn.Tracer
  alias Nx.Defn.{Composite, Expr}
  alias Nx.Tensor, as: T

  @enforce_keys [:ref, :device]
  defstruct [:quantized, :unrounded | @enforce_keys]

  @typedoc """
  With `:quantized`, the reference holds what `ExCubecl.quantize/2` made of the elements.
  `:unrounded` keeps what the next operation may need in order to do as compiled code does: the number
  that an f32 constant was made from, or a sum of narrow floats in f32, for its mean.
  """
  @type t :: %__MODULE__{
          ref: reference(),
          device: Device.t(),
          quantized: tuple() | nil,
          unrounded: number() | reference() | nil
        }

  @impl true
  def init(opts) do
    if opts != [], do: Device.resolve(opts)
    opts
  end

  @impl true
  def from_binary(%T{type: type} = out, data, opts) do
    device = Device.resolve(opts)
    storage = Storage.from_binary(Elements.to_stored(data, type), Type.stored(type), device)
    holding(out, storage, device)
  end

  @impl true
  def constant(%T{shape: {}, type: {:f, 32} = type} = out, number, opts) when is_number(number),
    do: out |> from_binary(Elements.encode(number, type), opts) |> keeping(number)

  def constant(%T{shape: {}, type: {kind, bits} = type} = out, number, opts)
      when (kind == :f and bits >= 32) or (kind in [:s, :u] and bits >= 8 and is_integer(number)),
      do: from_binary(out, Elements.encode(number, type), opts)

  # The number is an argument, so that one program serves every value.
  def constant(out, number, opts) do
    number = Elements.as_constant(number, out.type)
    type = Elements.number_type(number, out.type)
    arguments = [Elements.encode(number, type)]
    hd(launch(:constant, :as_type, [{type, {}}], arguments, [out], Device.resolve(opts)))
  end

  @impl true
  def eye(out, opts), do: hd(launch(:eye, :eye, [], [], [out], Device.resolve(opts)))

  @impl true
  def iota(out, axis, opts),
    do: hd(launch(:iota, {:iota, axis}, [], [], [out], Device.resolve(opts)))

  @impl true
  def to_binary(%T{data: %{quantized: {_bits, lines, depth, last?, _dtype}}} = tensor, limit) do
    # Only whole blocks of rows can be decoded without the rest.
    {rows, columns} = if last?, do: {lines, depth}, else: {depth, lines}
    wanted = min(rows, (div(limit, 64 * columns) + 1) * 64)
    matrix = %{tensor | shape: {rows, columns}, names: [nil, nil], vectorized_axes: []}
    first = &Nx.slice_along_axis(&1, 0, wanted)
    to_binary(if(wanted < rows, do: jit(first, [matrix]), else: decoded(matrix)), limit)
  end

  def to_binary(%T{data: %{ref: ref}, type: type}, limit),
    do: ref |> Storage.to_binary(0, limit * Type.size(type)) |> Elements.from_stored(type)

  @impl true
  def to_batched(out, tensor, opts) do
    {size, total} = {elem(out.shape, 0), elem(tensor.shape, 0)}
    last = if opts[:leftover] == :repeat, do: total - 1, else: total - size

    Stream.map(0..last//size, fn
      start when start + size <= total ->
        %{out | data: Nx.slice_along_axis(tensor, start, size).data}

      start ->
        tail = Nx.slice_along_axis(tensor, start, total - start)
        concatenate(out, [tail, Nx.slice_along_axis(tensor, 0, start + size - total)], 0)
    end)
  end

  @impl true
  def inspect(%T{data: data} = tensor, %{limit: limit} = opts) do
    binary = Nx.to_binary(tensor, if(limit == :infinity, do: [], else: [limit: limit + 1]))
    elements = Nx.Backend.inspect(tensor, binary, opts)

    if Application.get_env(:ex_cubecl, :inspect_device, false) do
      Inspect.Algebra.line("ExCubecl.Backend<#{Format.device(data.device)}>", elements)
    else
      elements
    end
  rescue
    error in Error -> "(#{error.reason})"
  end

  @impl true
  def backend_copy(%T{data: %{ref: ref}} = tensor, __MODULE__, opts) do
    device = destination(tensor, opts)
    tensor |> holding(Storage.copy(ref, device), device) |> in_form(tensor.data.quantized)
  end

  def backend_copy(tensor, Nx.Tensor, opts), do: backend_copy(tensor, Nx.BinaryBackend, opts)

  def backend_copy(tensor, backend, opts),
    do: backend.from_binary(tensor, Nx.to_binary(tensor), opts)

  @impl true
  def backend_transfer(%T{data: %{ref: ref, device: device}} = tensor, backend, opts) do
    if backend == __MODULE__ and node(ref) == node() and destination(tensor, opts) == device do
      # Raises if its data is gone, as any other transfer would.
      Storage.info(ref)
      tensor
    else
      tap(backend_copy(tensor, backend, opts), fn _copy -> backend_deallocate(tensor) end)
    end
  end

  defp destination(tensor, opts),
    do: Device.chosen(opts) || if(opts[:keep_device], do: device([tensor]), else: :cpu)

  @impl true
  def backend_deallocate(%T{data: %{ref: ref, unrounded: unrounded}}) do
    if is_reference(unrounded), do: Storage.deallocate(unrounded)
    Storage.deallocate(ref)
  end

  @impl true
  def to_pointer(%T{data: %{quantized: form}}, _opts) when form != nil do
    raise ArgumentError,
          "a quantised tensor has no elements in memory to point to. Decode it first, " <>
            "as Nx.multiply(tensor, 1) does"
  end

  def to_pointer(%T{data: %{ref: ref}, type: type}, opts) do
    check_pointer!(opts[:kind] || opts[:mode] || :local, type)
    {address, size} = Storage.to_pointer(ref)
    %Nx.Pointer{kind: :local, address: address, data_size: size}
  end

  @impl true
  def from_pointer(%Nx.Pointer{} = pointer, type, shape, backend_opts, opts) do
    check_pointer!(pointer.kind, type)
    size = Nx.size(shape) * Type.size(type)

    if pointer.data_size != size do
      raise ArgumentError,
            "invalid pointer data_size for shape #{Kernel.inspect(shape)}, " <>
              "expected: #{size}, got: #{Kernel.inspect(pointer.data_size)}"
    end

    if Device.resolve(backend_opts ++ [client: :host]) != :cpu do
      raise ArgumentError, "ExCubecl supports pointers only to host memory, with device: :cpu"
    end

    storage = Storage.from_pointer(pointer.address, size, Type.stored(type))
    holding(Nx.template(shape, type, names: opts[:names]), storage, :cpu)
  end

  defp check_pointer!(:local, {_kind, bits}) when bits >= 8, do: :ok

  defp check_pointer!(kind, type) do
    raise ArgumentError,
          "ExCubecl supports only :local pointers to types of whole bytes, " <>
            "got: #{Kernel.inspect(kind)} and #{Nx.Type.to_string(type)}"
  end

  @impl true
  def reshape(out, tensor), do: sharing(out, tensor, tensor.data.quantized)

  @impl true
  def transpose(out, tensor, axes) do
    form = tensor.data.quantized
    form = form && axes == [1, 0] && Quantized.transpose(form, tensor.shape)
    if form, do: sharing(out, tensor, form), else: compute(:transpose, out, [tensor, axes])
  end

  @impl true
  def as_type(out, tensor) do
    form = tensor.data.quantized
    form = form && Quantized.cast(form, tensor.type, out.type)
    if form, do: sharing(out, tensor, form), else: compute(:as_type, out, [tensor])
  end

  defp sharing(out, %T{data: %{ref: ref, device: device}}, form) do
    device = if node(ref) == node(), do: device, else: :cpu
    out |> holding(Storage.share(ref), device) |> in_form(form)
  end

  defp in_form(tensor, nil), do: tensor
  defp in_form(tensor, form), do: put_in(tensor.data.quantized, form)

  @impl true
  def squeeze(out, tensor, _axes), do: reshape(out, tensor)

  @impl true
  def sum(out, tensor, opts), do: total(:sum, out, [tensor, opts])

  @impl true
  def window_sum(out, tensor, sizes, opts), do: total(:window_sum, out, [tensor, sizes, opts])

  defp total(name, %T{type: type} = out, args) when is_narrow_float(type) do
    wide = compute(name, %{out | type: {:f, 32}}, args)
    :as_type |> compute(out, [wide]) |> keeping(wide.data.ref)
  end

  defp total(name, out, args), do: compute(name, out, args)

  for name <- ~w(add subtract multiply divide pow remainder atan2 min max)a do
    @impl true
    def unquote(name)(%T{type: type} = out, a, b) when is_narrow_float(type),
      do: compute(unquote(name), out, narrow_operands(unquote(name), a, b, type))

    def unquote(name)(out, a, b), do: compute(unquote(name), out, [a, b])
  end

  # A mean divides its sum before rounding it, because the sum may overflow a type that holds the mean.
  defp narrow_operands(:divide, %T{data: %{unrounded: sum}} = a, %T{shape: {}} = count, _type)
       when is_reference(sum) and elem(count.type, 0) in [:s, :u],
       do: [holding(%{a | type: {:f, 32}}, sum, a.data.device), count]

  defp narrow_operands(_name, a, b, type), do: [as_constant(a, type), as_constant(b, type)]

  # An f32 tensor would have made the result f32, so this one stands for a number.
  defp as_constant(%T{type: {:f, 32}, shape: {}} = scalar, type) do
    number = Map.get(scalar.data, :unrounded) || Nx.to_number(scalar)
    Nx.tensor(number, type: type, backend: Nx.BinaryBackend)
  end

  defp as_constant(tensor, _type), do: tensor

  defp keeping(tensor, unrounded), do: put_in(tensor.data.unrounded, unrounded)

  @impl true
  def reduce(out, tensor, initial, opts, fun) do
    out = Versions.template(out)
    jit(&Expr.reduce(out, &1, &2, opts, fun), [tensor, initial])
  end

  @impl true
  def window_reduce(out, tensor, initial, sizes, opts, fun) do
    out = Versions.template(out)
    jit(&Expr.window_reduce(out, &1, &2, sizes, opts, fun), [tensor, initial])
  end

  @impl true
  def triangular_solve(out, a, b, opts) do
    check_diagonal!(a)
    compute(:triangular_solve, out, [a, b, opts])
  end

  @impl true
  def block(%name{} = struct, out, args, fun) do
    case Ops.block(struct, args) do
      nil -> jit_default(struct, args, fun)
      :solve -> solve(out, args)
      op when is_tuple(out) -> List.to_tuple(run(name, op, args, Tuple.to_list(out)))
      op -> hd(run(name, op, args, [out]))
    end
  end

  defp jit_default(struct, args, fun) do
    {tensors, opts} = Enum.split_while(args, &(not is_list(&1)))
    traced = fn tensors -> apply(fun, [struct | Tuple.to_list(tensors)] ++ opts) end
    jit(traced, [List.to_tuple(tensors)], device(tensors))
  end

  # A singular matrix gives no finite solution, so only then is it worth factoring again.
  defp solve(out, [a, _b] = args) do
    [solution] = run(:solve, :solve, args, [out])
    unbounded? = any?(&Nx.logical_or(Nx.is_nan(&1), Nx.is_infinity(&1)), solution)
    if unbounded?, do: a |> Nx.LinAlg.lu() |> elem(2) |> check_diagonal!()
    solution
  end

  defp check_diagonal!(matrix) do
    if any?(&Nx.logical_and(Nx.eye(&1.shape), Nx.equal(&1, 0)), matrix) do
      raise ArgumentError, "can't solve for singular matrix"
    end
  end

  defp any?(test, tensor), do: Nx.to_number(jit(&Nx.any(test.(&1)), [tensor])) == 1

  # Every other callback is one op of the table.
  for {name, arity} <- Nx.Backend.behaviour_info(:callbacks) -- Module.definitions_in(__MODULE__) do
    [out | args] = Macro.generate_arguments(arity, __MODULE__)

    @impl true
    def unquote(name)(unquote(out), unquote_splicing(args)),
      do: compute(unquote(name), unquote(out), unquote(args))
  end

  @doc false
  # The tensor with plain elements.
  @spec decoded(T.t(struct())) :: T.t(struct())
  def decoded(%T{data: %{quantized: form}} = tensor) when form != nil,
    do: compute(:as_type, tensor, [tensor])

  def decoded(tensor), do: tensor

  @doc false
  # What a program takes for a tensor of any backend: its words, if it is quantised.
  @spec argument(T.t(struct())) :: Program.argument()
  def argument(%T{data: %__MODULE__{ref: ref}}), do: ref

  def argument(%T{data: %Expr{}} = tensor) do
    raise ArgumentError,
          "cannot pass a tensor expression as argument to defn, got: #{Kernel.inspect(tensor)}"
  end

  def argument(%T{data: %Nx.TemplateBackend{}} = template) do
    raise ArgumentError,
          "cannot run on the template #{describe(signatures([template]))}, which has no data. " <>
            "Pass a tensor: only compile/3, explain/3 and export/4 take templates"
  end

  def argument(%T{type: type} = tensor), do: Elements.to_stored(Nx.to_binary(tensor), type)

  @doc false
  # Gives each template of a container the next storage.
  @spec fill(Nx.Container.t(), [Storage.t() | t()], Device.t()) :: Nx.Container.t()
  def fill(%T{} = template, [storage], device), do: holding(template, storage, device)

  def fill(templates, storages, device) do
    {filled, []} = Composite.traverse(templates, storages, &{holding(&1, hd(&2), device), tl(&2)})
    filled
  end

  defp holding(out, %__MODULE__{} = data, _device), do: %{out | data: data}
  defp holding(out, storage, device), do: %{out | data: %__MODULE__{ref: storage, device: device}}

  defp compute(name, out, args) do
    {op, operands} = Ops.callback(name, args)
    hd(run(name, op, operands, [out]))
  end

  # Indices are arguments too, so that one program serves every slice of a shape.
  defp run(name, op, operands, outs) do
    {inputs, forms} = {signatures(operands), Quantized.among(operands)}
    launch(name, op, inputs, arguments(operands), outs, device(operands), forms)
  end

  defp arguments([index | rest]) when is_integer(index),
    do: [Elements.encode(index, {:s, 64}) | arguments(rest)]

  defp arguments([tensor | rest]), do: [argument(tensor) | arguments(rest)]
  defp arguments([]), do: []

  # `name` is that of the callback or the block, for errors.
  defp launch(name, op, inputs, arguments, outs, device, forms \\ []) do
    outputs = signatures(outs)

    program =
      Cache.fetch(Cache.Ops, {op, inputs, outputs, device, forms}, fn ->
        trace = Quantized.taking(Tracer.single(op, inputs, outputs), forms)
        about = %{function: "eager #{label(name)}", changes: []}
        program = Program.compile(trace, device, :eager, :exact, about)
        {program, program.bytes}
      end)

    try do
      :lists.zipwith(&holding(&1, &2, device), outs, Program.run(program, arguments))
    rescue
      error in Error ->
        call = "#{label(name)}(#{describe(inputs)}) -> #{describe(outputs)}"
        reraise Error.within(error, "#{call} on #{Format.device(device)}"), __STACKTRACE__
    end
  end

  defp label(name),
    do: name |> Atom.to_string() |> String.split(".") |> List.last() |> Macro.underscore()

  defp describe(signatures),
    do: Enum.map_join(signatures, ", ", fn {type, shape} -> Type.describe(type, shape) end)

  defp signatures([index | rest]) when is_integer(index), do: [{{:s, 64}, {}} | signatures(rest)]
  defp signatures([tensor | rest]), do: [{tensor.type, Elements.shape(tensor)} | signatures(rest)]
  defp signatures([]), do: []

  @doc false
  # The first GPU of this node that any of the operands is on, or else the CPU.
  @spec device([term()]) :: Device.t()
  def device([%T{data: %__MODULE__{device: {:gpu, _index} = gpu, ref: ref}} | _rest])
      when node(ref) == node(),
      do: gpu

  def device([_other | rest]), do: device(rest)
  def device([]), do: :cpu

  defp jit(fun, tensors), do: jit(fun, tensors, device(tensors))

  # An eager op only borrows its operands, whatever they are marked as.
  defp jit(fun, args, device) do
    args = for arg <- args, do: Composite.traverse(arg, &Versions.keep(Nx.to_tensor(&1)))
    opts = [compiler: ExCubecl, device: device, optimize: true, on_conflict: :force]
    Nx.Defn.jit_apply(fun, args, opts)
  end
end
