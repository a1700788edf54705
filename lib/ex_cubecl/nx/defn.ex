defmodule ExCubecl.Defn do
  @moduledoc false
  # The `Nx.Defn.Compiler` behind `ExCubecl`: from a closure and its argument types to a program, through
  # a cache, and from arguments to results.

  require Logger

  alias ExCubecl.{Backend, Cache, Format, OptionNames, Outcome, Program, Storage, Versions}
  alias ExCubecl.Defn.{Callbacks, Capture, Changes, Closure, Compiled, Options, Recompiles}
  alias Nx.Tensor, as: T

  @spec jit(function(), [term()], function(), [list()], keyword()) :: [Nx.Container.t()]
  def jit(closure, vars, fun, args_list, opts) do
    options = Options.read(opts)

    Enum.map(args_list, fn arguments ->
      case fetch(closure, vars, fun, arguments, options) do
        {compiled, tensors} -> run(compiled, tensors, options)
        compiled -> run(compiled, Compiled.tensors(compiled, arguments), options)
      end
    end)
  end

  @spec compile(function(), [term()], function(), keyword()) :: function()
  def compile(closure, vars, fun, opts) do
    options = Options.read(opts)
    compiled = with {compiled, []} <- fetch(closure, vars, fun, nil, options), do: compiled
    types = :erlang.phash2(signature(vars))

    fn
      :contents -> {compiled, options, types}
      args_list -> Enum.map(args_list, &run(compiled, Compiled.tensors(compiled, &1), options))
    end
  end

  @doc "Compiles `fun` for tensors or templates, with every one of them as an input, in order."
  @spec program(function(), list(), keyword()) :: Program.t()
  def program(fun, args, opts) do
    {compiled, _tensors, _options} = prepare(fun, args, opts, all_inputs: true, echoes: false)
    compiled.program
  end

  @spec profile(function(), list(), keyword()) :: ExCubecl.Profile.t()
  def profile(fun, args, opts) do
    OptionNames.check!(Outcome.options!(opts), [:runs])
    {own, opts} = Keyword.split(opts, [:runs])
    {%{program: program} = compiled, tensors, options} = prepare(fun, args, opts, [])
    callback = Callbacks.bind(compiled.callbacks, options.hooks, program.device)
    inputs = inputs(Enum.map(tensors, &Versions.keep/1), program.device, options)
    Program.profile(program, inputs, callback, own)
  end

  @spec cached?(function(), list(), keyword()) :: boolean()
  def cached?(fun, args, opts) do
    {closure, {vars, _fun, arguments, opts}} = Capture.keyed_call(fun, args, opts)
    options = Options.read(opts)

    case Cache.peek(Cache.Functions, key(closure, vars, options)) do
      nil -> false
      found -> Compiled.fitted?(found, Compiled.tensors(found, arguments), options.device)
    end
  end

  # Compiles outside the cache, unless the function is from `compile/4`.
  defp prepare(fun, args, opts, how) do
    {closure, {vars, fun, arguments, opts}} = Capture.keyed_call(fun, args, opts)

    case Closure.unwrap(closure) do
      {:compiled, inner} ->
        {compiled, options} = contents!(inner, vars)
        tensors = Compiled.tensors(compiled, arguments)
        {Compiled.fit(compiled, tensors, options.device), tensors, options}

      _traceable ->
        {options, about} = {Options.read(opts), %{function: Closure.name(closure), changes: []}}

        {compiled, source} =
          Compiled.trace(fun, vars, Compiled.named(closure, vars), options, how)

        tensors = Compiled.tensors(compiled, arguments)
        {Compiled.place(compiled, source, tensors, options.device, about, how), tensors, options}
    end
  end

  defp contents!(inner, vars) do
    if Function.info(inner, :module) != {:module, __MODULE__},
      do: raise(ArgumentError, "the function was compiled by another compiler than ExCubecl")

    {compiled, options, types} = inner.(:contents)

    if types != :erlang.phash2(signature(vars)),
      do: raise(ArgumentError, "expected arguments like those that the function was compiled for")

    {compiled, options}
  end

  # A caller that compiles has made its arguments to do so, and gets them too.
  defp fetch(closure, vars, fun, arguments, options) do
    key = key(closure, vars, options)
    build = fn -> build(closure, key, vars, fun, arguments, options) end
    if options.cache, do: Cache.fetch(Cache.Functions, key, build), else: elem(build.(), 2)
  end

  defp key(closure, vars, options),
    do: {Cache.identify(closure), signature(vars), Options.settings(options)}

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

  # With no arguments, it is for `compile/4`.
  defp build(closure, key, vars, fun, arguments, options) do
    {started, named} = {System.monotonic_time(), Compiled.named(closure, vars)}
    {compiled, source} = Compiled.trace(fun, vars, named, options)
    tensors = if arguments, do: Compiled.tensors(compiled, arguments), else: []

    how = if arguments && options.cache, do: :implied, else: :asked
    changes = Recompiles.note(closure, Changes.outline(closure, key, named), how)
    about = %{function: Closure.name(closure), changes: changes}
    compiled = Compiled.place(compiled, source, tensors, options.device, about)

    if options.debug, do: debug("traced and compiled", compiled.program, started, changes)
    {compiled, compiled.program.bytes, {compiled, tensors}}
  end

  defp run(compiled, tensors, %{debug: true} = options) do
    {started, compiled} =
      {System.monotonic_time(), Compiled.fit(compiled, tensors, options.device)}

    results = run(compiled, tensors, %{options | debug: false})
    debug("ran", compiled.program, started, [])
    results
  end

  defp run(compiled, tensors, options) do
    %{program: %{device: device} = program} =
      compiled = Compiled.fit(compiled, tensors, options.device)

    callback = Callbacks.bind(compiled.callbacks, options.hooks, device)
    results = Program.run(program, inputs(tensors, device, options), callback)
    Backend.fill(compiled.output, with_echoes(compiled.echoes, results, tensors, device), device)
  end

  defp with_echoes([{index, input} | echoes], results, tensors, device) do
    %T{data: data} = Enum.at(tensors, input)
    echo = %{data | ref: Storage.copy(data.ref, device), device: device}
    with_echoes(echoes, List.insert_at(results, index, echo), tensors, device)
  end

  defp with_echoes([], results, _tensors, _device), do: results

  defp inputs(tensors, {:gpu, _index}, %{lazy: true}), do: :lists.map(&lazy_input/1, tensors)
  defp inputs(tensors, _device, _options), do: :lists.map(&input/1, tensors)

  defp lazy_input(%T{data: %Backend{device: :cpu}} = tensor),
    do: with(ref when is_reference(ref) <- input(tensor), do: Storage.transient(ref))

  defp lazy_input(tensor), do: input(tensor)

  defp input(%T{data: %Backend{ref: ref, quantized: nil}} = tensor),
    do: if(Versions.donatable?(tensor), do: {:donate, ref}, else: ref)

  defp input(tensor), do: Backend.argument(tensor)

  defp debug(deed, program, started, changes) do
    time = System.convert_time_unit(System.monotonic_time() - started, :native, :nanosecond)
    line = "ExCubecl #{deed} #{program.function} on #{Format.device(program.device)}"
    Logger.debug(Enum.join(["#{line} in #{Format.nanoseconds(time)}" | changes], "; "))
  end
end
