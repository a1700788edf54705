defmodule ExCubecl.Defn do
  @moduledoc false
  # The `Nx.Defn.Compiler` behind `ExCubecl`: from a closure and its argument types to a program, through
  # a cache, and from arguments to results.

  alias ExCubecl.{Backend, Cache, Device, Program, Versions}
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
    {vars, fun, _arguments, opts} = Capture.call(fun, args, opts)
    build(vars, fun, settings(opts), all_inputs: true).program
  end

  @spec profile(function(), list(), keyword()) :: ExCubecl.Profile.t()
  def profile(fun, args, opts) do
    {vars, fun, arguments, opts} = Capture.call(fun, args, opts)
    execute(build(vars, fun, settings(opts)), arguments, hooks(opts), &Program.profile/3)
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

  defp build(vars, fun, {device, optimize?, precision, hook_names}, opts \\ []) do
    {trace, traced} = Map.pop!(Tracer.trace(fun, vars, [hooks: hook_names] ++ opts), :trace)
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

  defp run(compiled, arguments, hooks) do
    results = execute(compiled, arguments, hooks, &Program.run/3)
    Backend.fill(compiled.output, results, compiled.program.device)
  end

  defp execute(%{program: program} = compiled, arguments, hooks, run) do
    inputs = inputs(compiled.positions, List.to_tuple(arguments))
    run.(program, inputs, Callbacks.bind(compiled.callbacks, hooks, program.device))
  end

  defp inputs([position | rest], arguments),
    do: [input(elem(arguments, position).()) | inputs(rest, arguments)]

  defp inputs([], _arguments), do: []

  defp input(%T{data: %Backend{ref: ref}} = tensor),
    do: if(Versions.donatable?(tensor), do: {:donate, ref}, else: ref)

  defp input(tensor), do: Backend.argument(tensor)
end
