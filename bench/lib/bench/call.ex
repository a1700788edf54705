defmodule Bench.Call do
  @moduledoc """
  A call of an Nx function, ready to be timed.

    * `:run` - makes the call on ExCubecl.
    * `:fun` and `:args` - what it computes, from which XLA's side is recorded.
    * `:mode` - how XLA is to treat that graph.
    * `:options` - the compiler's options, if the call runs one compiled program.
  """

  @enforce_keys [:run]
  defstruct [:run, :fun, :options, args: [], mode: :compiled]

  @type mode :: :compiled | :eager | :compiling

  @type t :: %__MODULE__{
          run: (-> term()),
          fun: fun() | nil,
          args: [Nx.Container.t()],
          mode: mode(),
          options: keyword() | nil
        }

  @doc "`fun` as it is, which XLA takes as one computation."
  @spec direct(fun(), [Nx.Container.t()]) :: t()
  def direct(fun, args), do: through(fun, fun, args)

  @doc "Op by op on both sides. A `defn` that is simply called goes through Nx's evaluator."
  @spec eager(fun(), [Nx.Container.t()]) :: t()
  def eager(fun, args), do: %{direct(fun, args) | mode: :eager}

  @doc "Through `jit`, and so through the cache of programs."
  @spec jitted(fun(), [Nx.Container.t()]) :: t()
  def jitted(fun, args),
    do: %{through(Nx.Defn.jit(fun, compiler: ExCubecl), fun, args) | options: []}

  @doc "Compiled beforehand, as servings and training loops do."
  @spec compiled(fun(), [Nx.Container.t()], keyword()) :: t()
  def compiled(fun, args, options \\ []),
    do: %{through(compile(fun, args, options), fun, args) | options: options}

  @doc "Compiles `fun` for the shapes of `args`, and does not run it."
  @spec compiling(fun(), [Nx.Container.t()]) :: t()
  def compiling(fun, args),
    do: %__MODULE__{run: fn -> compile(fun, args, []) end, fun: fun, args: args, mode: :compiling}

  defp through(callee, fun, args),
    do: %__MODULE__{run: fn -> apply(callee, args) end, fun: fun, args: args}

  defp compile(fun, args, options),
    do: Nx.Defn.compile(fun, args, [compiler: ExCubecl] ++ options)
end
