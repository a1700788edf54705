defmodule ExCubecl.Defn.Capture do
  @moduledoc false
  # Has Nx prepare a call as it would for a compiler, and hands that back instead of running it.

  import ExCubecl.Outcome

  @typedoc "The parameters, the function that traces them, the lazy arguments and the options."
  @type call :: {[term()], function(), [(-> Nx.Tensor.t())], keyword()}

  @spec call(function(), list(), keyword()) :: call()
  def call(fun, args, opts) when is_function(fun, length(args)) do
    opts = Keyword.merge(options!(opts), compiler: __MODULE__, on_conflict: :force)
    Nx.Defn.jit_apply(fun, args, opts)
  end

  def call(fun, args, _opts) when is_function(fun) do
    {:arity, arity} = Function.info(fun, :arity)
    expected!("a list of #{ExCubecl.Format.count(arity, "argument")} for #{inspect(fun)}", args)
  end

  def call(other, _args, _opts), do: expected!("a function", other)

  @spec __jit__(term(), [term()], function(), [list()], keyword()) :: [call()]
  def __jit__(_key, vars, fun, [arguments], opts), do: [{vars, fun, arguments, opts}]
end
