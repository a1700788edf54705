defmodule ExCubecl.AheadOfTime do
  @moduledoc false
  # `ExCubecl.Export` on Nx's functions and tensors.

  alias ExCubecl.{Backend, Elements, Export, Names, Native, Outcome, Program, Quantized}
  alias ExCubecl.Defn.{Capture, Tracer}
  alias ExCubecl.{OptionNames, State, Storage, Type}
  alias Nx.Defn.Composite
  alias Nx.Tensor, as: T

  @listed_names 8

  @spec export(function(), list(), Path.t(), keyword()) :: ExCubecl.outcome()
  def export(fun, args, path, opts),
    do: export_entries([{Export.default_entry(), {fun, args}}], path, opts)

  @spec export_entries(ExCubecl.entries(), Path.t(), keyword()) :: ExCubecl.outcome()
  def export_entries(entries, path, opts) do
    Outcome.of(fn ->
      OptionNames.check!(opts, [:devices, :state])
      {own, opts} = Keyword.split(opts, [:devices, :state])
      check_device!(opts[:device], Keyword.get(own, :devices, [:cpu]))
      Export.write_entries!(definitions(entries, opts), path, own)
    end)
  end

  @spec run(Program.t(), inputs, keyword()) :: ExCubecl.outcome(inputs)
        when inputs: [T.t()] | map()
  def run(program, inputs, opts) do
    Outcome.of(fn ->
      opts = Keyword.validate!(Outcome.options!(opts), [:entry, :state])
      %Program{entries: [entry]} = program = Export.entry!(program, opts[:entry])
      state = if opts[:state], do: State.ref!(opts[:state])
      held? = &(&1.state and state != nil)
      given = bind(inputs, entry.inputs, held?)
      arguments = Enum.map(entry.inputs, &argument(&1, given, held?.(&1)))
      results = execute(program, entry, arguments, state)

      outputs =
        for {port, storage} <- results,
            do: {port.name, Backend.fill(Elements.template(port), [storage], program.device)}

      {:ok, if(is_list(inputs), do: Enum.map(outputs, &elem(&1, 1)), else: Map.new(outputs))}
    end)
  end

  # Under jit `:device` chooses where to run, so here it is easily taken for `:devices`.
  defp check_device!(device, devices) do
    kind = with {:gpu, _index} <- device, do: :gpu

    unless kind == nil or kind in List.wrap(devices) do
      raise ArgumentError,
            "device: #{inspect(device)} is an option of load/2. Choose the file's plans with " <>
              ":devices, such as devices: [:cpu, :gpu]"
    end
  end

  defp definitions([only], opts), do: [definition(only, opts)]

  defp definitions(entries, opts) when is_list(entries) or is_map(entries),
    do: Enum.map(entries, &definition_among_several(&1, opts))

  defp definitions(other, opts), do: [definition(other, opts)]

  defp definition_among_several({name, _call} = entry, opts) do
    definition(entry, opts)
  rescue
    error ->
      message = "entry #{Export.name!(name)}: #{Exception.message(error)}"
      reraise ArgumentError, message, __STACKTRACE__
  end

  defp definition_among_several(other, opts), do: definition(other, opts)

  defp definition({name, {fun, args}}, opts) do
    {vars, fun, arguments, opts} = Capture.call(fun, args, opts)
    hooks = Map.keys(Keyword.get(opts, :hooks, %{}))
    %{trace: trace, output: output} = Tracer.trace(fun, vars, all_inputs: true, hooks: hooks)
    tensors = Enum.map(arguments, & &1.())
    trace = Quantized.taking(trace, Quantized.among(tensors))
    frozen = Enum.map(tensors, &frozen/1)
    inputs = for {path, nil} <- Enum.zip(argument_paths(args, vars), frozen), do: path
    outputs = for path <- Names.paths(output), do: {path, 0}
    program = Program.compile(trace, :cpu, true, Program.precision(opts))
    names = {Names.distinct(inputs), Names.distinct(outputs)}
    {name, program, frozen, names, Keyword.get(opts, :optimize, true)}
  end

  defp definition(other, _opts),
    do: Outcome.expected!("entries such as [name: {fun, args}]", other)

  defp argument_paths(args, vars) do
    positions = for {arg, position} <- Enum.with_index(args), traced?(arg), do: position

    for {var, position} <- Enum.zip(vars, positions),
        path <- Names.paths(var),
        do: {path, position}
  end

  # Nx hands options and functions on as they are.
  defp traced?(arg) when is_list(arg) or is_function(arg) or is_function(elem(arg, 0)), do: false
  defp traced?(_container), do: true

  defp frozen(%T{data: %Nx.TemplateBackend{}}), do: nil

  defp frozen(tensor) do
    with ref when is_reference(ref) and node(ref) != node() <- Backend.argument(tensor),
         do: Storage.to_binary(ref)
  end

  # What is given for each name.
  defp bind(tensors, ports, held?) when is_list(tensors) do
    ports = Enum.reject(ports, held?)

    if length(tensors) != length(ports),
      do: raise(ArgumentError, "expected #{length(ports)} inputs, got #{length(tensors)}")

    Map.new(Enum.zip_with(ports, tensors, &{&1.name, &2}))
  end

  defp bind(%{} = inputs, ports, _held?) when not is_struct(inputs) do
    known = MapSet.new(ports, & &1.name)

    for {key, value} <- inputs, {name, tensor} <- named(key, value), reduce: %{} do
      %{^name => _tensor} -> raise ArgumentError, "the input #{name} is given twice"
      given -> if name in known, do: Map.put(given, name, tensor), else: unknown!(name, ports)
    end
  end

  defp bind(other, _ports, _held?),
    do: Outcome.expected!("a list of tensors, or a map of them by name", other)

  defp named(key, value) do
    if is_struct(value, T) or Nx.Container.impl_for(value) == nil,
      do: [{Export.name!(key), value}],
      else: Enum.zip(Names.paths(%{key => value}), Composite.flatten_list([value]))
  end

  @spec unknown!(String.t(), [Program.tensor_type()]) :: no_return()
  defp unknown!(name, ports) do
    {first, rest} = ports |> Enum.sort_by(& &1.state) |> Enum.split(@listed_names)
    more = if rest == [], do: "", else: " and #{length(rest)} more"
    names = Enum.map_join(first, ", ", & &1.name) <> more
    known = if ports == [], do: "there are none", else: "expected one of #{names}"
    raise ArgumentError, "there is no input #{inspect(name)}: #{known}"
  end

  # `nil` stands for the state's own tensor.
  defp argument(%{name: name} = port, given, held?) do
    case given do
      %{^name => tensor} ->
        Backend.argument(Backend.decoded(checked(tensor, port)))

      %{} when held? ->
        nil

      %{} ->
        advice = if port.state, do: ", or the option :state", else: ""
        raise ArgumentError, "the input #{name} is missing: expected #{describe(port)}#{advice}"
    end
  end

  defp checked(%T{} = tensor, port) do
    if Elements.tensor_type(tensor) != {port.dtype, port.complex, port.shape} do
      raise ArgumentError,
            "expected input #{port.name} to be #{describe(port)}, got #{describe(tensor)}"
    end

    tensor
  end

  defp checked(other, port) when is_number(other) or is_struct(other),
    do: checked(Nx.to_tensor(other), port)

  defp checked(other, port),
    do: Outcome.expected!("input #{port.name} to be #{describe(port)}", other)

  # Gives the outputs that no state keeps, each with its storage.
  defp execute(program, entry, arguments, nil),
    do: Enum.zip(entry.outputs, Program.run(program, arguments))

  defp execute(program, entry, arguments, state) do
    # A deallocated input must be refused while the state still has its tensors.
    for storage <- arguments, is_reference(storage), do: Storage.info(storage)
    {lent, loan} = Native.state_lend(state, program.ref)
    {arguments, []} = entry.inputs |> Enum.zip(arguments) |> Enum.map_reduce(lent, &lend/2)

    try do
      {kept, results} = program |> execute(entry, arguments, nil) |> Enum.split_with(&kept?/1)
      :ok = Native.state_repay(loan, Enum.map(kept, &elem(&1, 1)))
      results
    after
      # If the run failed, the state says so now, rather than after some later collection.
      Native.state_abandon(loan)
    end
  end

  defp lend({%{state: true}, given}, [own | lent]), do: {given || {:donate, own}, lent}
  defp lend({_port, given}, lent), do: {given, lent}

  defp kept?({port, _storage}), do: port.state

  defp describe(%T{} = tensor), do: Type.describe(tensor.type, Elements.shape(tensor))
  defp describe(port), do: describe(Elements.template(port))
end
