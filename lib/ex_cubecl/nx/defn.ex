defmodule ExCubecl.Defn do
  @moduledoc false
  # The `Nx.Defn.Compiler` behind `ExCubecl`: from a closure and its argument types to a program, through
  # a cache, and from arguments to results.

  alias ExCubecl.{Backend, Cache, Device, Program, Quantized, Storage, Versions}
  alias ExCubecl.Defn.{Callbacks, Capture, Tracer}
  alias Nx.Tensor, as: T

  @typedoc """
  See `t:ExCubecl.Defn.Tracer.traced/0`. `:source` is what another node needs to compile it again, as a
  binary, which is not copied out of the cache.
  """
  @type compiled :: %{
          program: Program.t(),
          source: binary(),
          positions: [non_neg_integer()],
          output: Nx.Container.t(),
          callbacks: tuple()
        }

  @spec jit(term(), [term()], function(), [list()], keyword()) :: [Nx.Container.t()]
  def jit(key, vars, fun, args_list, opts) do
    compiled = fetch(key, vars, fun, opts)
    Enum.map(args_list, &run(compiled, &1, hooks(opts)))
  end

  @spec compile(term(), [term()], function(), keyword()) :: ([list()] -> [Nx.Container.t()])
  def compile(key, vars, fun, opts) do
    {compiled, hooks} = {fetch(key, vars, fun, opts), hooks(opts)}
    fn args_list -> Enum.map(args_list, &run(on_this_node(compiled), &1, hooks)) end
  end

  @doc "Compiles `fun` for tensors or templates, with every one of them as an input, in order."
  @spec program(function(), list(), keyword()) :: Program.t()
  def program(fun, args, opts) do
    {vars, fun, arguments, opts} = Capture.call(fun, args, opts)
    {device, optimize?, precision, hook_names} = settings(opts)
    %{trace: trace} = Tracer.trace(fun, vars, hooks: hook_names, all_inputs: true)
    forms = arguments |> Enum.map(& &1.()) |> Quantized.among()
    Program.compile(Quantized.taking(trace, forms), device, optimize?, precision)
  end

  @spec profile(function(), list(), keyword()) :: ExCubecl.Profile.t()
  def profile(fun, args, opts) do
    {vars, fun, arguments, opts} = Capture.call(fun, args, opts)
    compiled = build(vars, fun, settings(opts))
    {profile, _echoes} = execute(compiled, arguments, hooks(opts), &Program.profile/3)
    profile
  end

  defp fetch(key, vars, fun, opts) do
    settings = settings(opts)
    key = {Cache.identify(key), signature(vars), settings}

    Cache.fetch(Cache.Functions, key, fn ->
      compiled = build(vars, fun, settings)
      {compiled, compiled.program.bytes}
    end)
  end

  defp signature(%T{} = tensor) do
    %{type: type, shape: shape, names: names, vectorized_axes: vectorized_axes} = tensor
    {type, shape, names, vectorized_axes, Versions.donatable?(tensor)}
  end

  # Plain containers skip the protocol, which sorts every map.
  defp signature([head | tail]), do: [signature(head) | signature(tail)]
  defp signature([]), do: []
  defp signature(tuple) when is_tuple(tuple), do: signature(Tuple.to_list(tuple))

  defp signature(%_{} = struct),
    do: elem(Nx.Container.traverse(struct, nil, &{signature(&1), &2}), 0)

  defp signature(%{} = map), do: {:maps.keys(map), signature(:maps.values(map))}

  # The options that the program depends on.
  defp settings(opts) do
    optimize? = Keyword.get(opts, :optimize, true)

    unless is_boolean(optimize?) do
      raise ArgumentError, "expected :optimize to be a boolean, got: #{inspect(optimize?)}"
    end

    {Device.resolve(opts), optimize?, Program.precision(opts), Map.keys(hooks(opts))}
  end

  defp hooks(opts), do: Keyword.get(opts, :hooks, %{})

  defp build(vars, fun, {device, optimize?, precision, hook_names}) do
    {trace, traced} = Map.pop!(Tracer.trace(fun, vars, hooks: hook_names), :trace)
    program = Program.compile(trace, device, optimize?, precision)
    source = :erlang.term_to_binary({trace, optimize?, precision})
    Map.merge(traced, %{program: program, source: source})
  end

  defp on_this_node(%{program: %{ref: ref}} = compiled) when node(ref) == node(), do: compiled

  defp on_this_node(%{program: remote, source: source} = compiled) do
    program =
      Cache.fetch(Cache.Functions, remote.ref, fn ->
        {trace, optimize?, precision} = :erlang.binary_to_term(source)
        device = Device.resolve(device: remote.device)
        program = Program.compile(trace, device, optimize?, precision)
        {program, program.bytes}
      end)

    %{compiled | program: program}
  end

  defp run(%{program: %{device: device}} = compiled, arguments, hooks) do
    {results, echoes} = execute(compiled, arguments, hooks, &Program.run/3)

    results =
      Enum.reduce(echoes, results, fn {index, %T{data: data}}, results ->
        List.insert_at(results, index, %{
          data
          | ref: Storage.copy(data.ref, device),
            device: device
        })
      end)

    Backend.fill(compiled.output, results, device)
  end

  # Also gives the quantised arguments that are results too, each with its place among those.
  defp execute(compiled, arguments, hooks, run) do
    tensors = tensors(compiled.positions, List.to_tuple(arguments))
    {program, echoes} = in_forms(compiled, Quantized.among(tensors))
    callback = Callbacks.bind(compiled.callbacks, hooks, program.device)
    outcome = run.(program, :lists.map(&input/1, tensors), callback)
    {outcome, for({index, input} <- echoes, do: {index, Enum.at(tensors, input)})}
  end

  # Nx shows a compiler only types and shapes, so the forms are not known before the call.
  defp in_forms(%{program: program}, []), do: {program, []}

  defp in_forms(%{program: dense, source: source}, forms) do
    Cache.fetch(Cache.Functions, {dense.ref, forms}, fn ->
      {trace, optimize?, precision} = :erlang.binary_to_term(source)
      {trace, echoes} = Quantized.without_echoes(trace, forms)

      program =
        Program.compile(Quantized.taking(trace, forms), dense.device, optimize?, precision)

      {{program, echoes}, program.bytes}
    end)
  end

  defp tensors([position | rest], arguments),
    do: [elem(arguments, position).() | tensors(rest, arguments)]

  defp tensors([], _arguments), do: []

  defp input(%T{data: %Backend{ref: ref, quantized: nil}} = tensor),
    do: if(Versions.donatable?(tensor), do: {:donate, ref}, else: ref)

  defp input(tensor), do: Backend.argument(tensor)
end
