defmodule ExCubecl.Defn.Capture do
  @moduledoc false
  # Has Nx prepare a call as it would for a compiler, and hands that back instead of running it.

  @typedoc "The parameters, the function that traces them, the lazy arguments and the options."
  @type call :: {[term()], function(), [(-> Nx.Tensor.t())], keyword()}

  @spec call(function(), list(), keyword()) :: call()
  def call(fun, args, opts),
    do:
      Nx.Defn.jit_apply(fun, args, Keyword.merge(opts, compiler: __MODULE__, on_conflict: :force))

  @spec __jit__(term(), [term()], function(), [list()], keyword()) :: [call()]
  def __jit__(_key, vars, fun, [arguments], opts), do: [{vars, fun, arguments, opts}]
end
