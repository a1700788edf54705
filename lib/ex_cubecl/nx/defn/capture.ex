defmodule ExCubecl.Defn.Capture do
  @moduledoc false
  # Has Nx prepare a call as it would for a compiler, and hands that back instead of running it.
  #
  # A jitted function stands for the function inside it, and its options for any that are not given.

  import ExCubecl.Outcome

  alias ExCubecl.Defn.Closure

  @typedoc "The parameters, the function that traces them, the lazy arguments and the options."
  @type call :: {[term()], function(), [(-> Nx.Tensor.t())], keyword()}

  @doc "For a caller that will trace the function."
  @spec call(function(), list(), keyword()) :: call()
  def call(fun, args, opts) do
    {key, {_vars, _fun, _arguments, opts} = call} = keyed_call(fun, args, opts)
    ExCubecl.OptionNames.check!(opts)

    if match?({:compiled, _inner}, Closure.unwrap(key)) do
      raise ArgumentError,
            "cannot trace a function from compile/3 again: give the function itself, " <>
              "or what jit/2 makes of it"
    end

    call
  end

  @doc "Also gives the closure that a compiler would know the call by."
  @spec keyed_call(function(), list(), keyword()) :: {function(), call()}
  def keyed_call(fun, args, opts) when is_function(fun, length(args)) do
    case Closure.unwrap(fun) do
      {:jitted, inner, own} ->
        keyed_call(inner, args, Keyword.merge(own, options!(opts)))

      _other ->
        opts = Keyword.merge(options!(opts), compiler: __MODULE__, on_conflict: :force)
        Nx.Defn.jit_apply(fun, args, opts)
    end
  end

  def keyed_call(fun, args, _opts) when is_function(fun) do
    {:arity, arity} = Function.info(fun, :arity)
    expected!("a list of #{ExCubecl.Format.count(arity, "argument")} for #{inspect(fun)}", args)
  end

  def keyed_call(%Nx.Serving{}, _args, _opts) do
    raise ArgumentError,
          "expected a function, got a serving. To profile one, make a request inside " <>
            "ExCubecl.profile_block/2"
  end

  def keyed_call(other, _args, _opts), do: expected!("a function", other)

  @spec __jit__(function(), [term()], function(), [list()], keyword()) :: [{function(), call()}]
  def __jit__(key, vars, fun, [arguments], opts), do: [{key, {vars, fun, arguments, opts}}]
end
