defmodule Bench.Program do
  @moduledoc """
  One benchmark.

    * `:inputs` - a list, or a function of the round's number. The second kind gets new shapes
      and a single call in each round, which is how compiling is timed.
    * `:prepare` - takes the input tensors and gives the call to time.
    * `:peers` - a label and a Python function for each peer.
    * `:fun` - the function, if the call is only that jitted, so that it can be recorded.
    * `:flops` - the arithmetic in one call, where XLA cannot count it.
  """

  alias Bench.Input

  @enforce_keys [:class, :name, :inputs, :prepare, :peers]
  defstruct [:flops, :fun | @enforce_keys]

  @type t :: %__MODULE__{
          class: atom(),
          name: atom(),
          inputs: [Input.t()] | (pos_integer() -> [Input.t()]),
          prepare: ([Nx.Tensor.t()] -> (-> term())),
          peers: [{String.t(), String.t()}],
          fun: fun() | nil,
          flops: number() | nil
        }

  @doc "The label of the main peer."
  @spec xla() :: String.t()
  def xla, do: "XLA (through JAX)"

  @doc """
  A program for each `name: inputs` entry, which jits that function of `module` and sets it
  against the function of that name in the Python module of the same name.
  """
  @spec jitted(atom(), module(), keyword([Input.t()]), String.t()) :: [t()]
  def jitted(class, module, entries, peer \\ xla()) do
    peer_module = module |> Module.split() |> List.last() |> Macro.underscore()

    for {name, inputs} <- entries do
      fun = Function.capture(module, name, length(inputs))

      %__MODULE__{
        class: class,
        name: name,
        inputs: inputs,
        fun: fun,
        prepare: &call(if(eager?(), do: fun, else: Nx.Defn.jit(fun, compiler: ExCubecl)), &1),
        peers: [{peer, "#{peer_module}.#{name}"}]
      }
    end
  end

  @doc "As `jitted/4`, for a module with programs of several classes."
  @spec by_class(module(), keyword(keyword([Input.t()]))) :: [t()]
  def by_class(module, classes) do
    Enum.flat_map(classes, fn {class, entries} -> jitted(class, module, entries) end)
  end

  @doc "A call of `fun` compiled beforehand, as servings and training loops make it."
  @spec compiled_call(fun(), [Nx.Container.t()]) :: (-> term())
  def compiled_call(fun, args), do: call(Nx.Defn.compile(fun, args, compiler: ExCubecl), args)

  @doc "A call of `fun` as it is."
  @spec call(fun(), [Nx.Container.t()]) :: (-> term())
  def call(fun, args), do: fn -> apply(fun, args) end

  @doc "Whether a filter is the program's class or a part of its name. No filter matches all."
  @spec matches?(t(), [String.t()]) :: boolean()
  def matches?(_program, []), do: true

  def matches?(%__MODULE__{class: class, name: name}, filters) do
    "#{class}" in filters or String.contains?("#{name}", filters)
  end

  # A `defn` that is simply called goes through Nx's evaluator, and so through the backend op by op.
  defp eager?, do: System.get_env("EAGER") == "1"
end
