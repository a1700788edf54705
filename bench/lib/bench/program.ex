defmodule Bench.Program do
  @moduledoc """
  One benchmark.

    * `:inputs` - a list, or a function of the round's number. The second kind gets new shapes
      and a single call in each round, which is how compiling is timed.
    * `:prepare` - takes the input tensors and gives the call to time.
    * `:peers` - XLA unless stated. See `t:peer/0`.
    * `:check` - see `t:check/0`.
    * `:fun` - the function, if the call is only that jitted, so that it can be recorded.
    * `:work` - see `t:work/0`. A program that has it is a model, and gets a row among them.
    * `:targets` - the ratio to reach, by a peer's label.
  """

  alias Bench.{Call, Input}

  @xla "XLA (through JAX)"

  @enforce_keys [:class, :name, :inputs, :prepare]
  defstruct [:fun, :work, peers: [{@xla, :xla}], check: :same, targets: %{}] ++ @enforce_keys

  @typedoc """
  A label, and what runs. XLA runs the call's own graph. Any other peer is a Python function of
  the inputs, with its options.
  """
  @type peer :: {String.t(), :xla | {String.t(), keyword()}}

  @typedoc """
  `:same` wants each peer's values, to within their type's tolerance, and `:within` states another.
  Narrow models round differently on each side, so `:near_f32` names a Python function of the inputs
  and the first output, which gives its distance from the f32 model's, and the greatest allowed.
  """
  @type check :: :same | {:within, float()} | {:near_f32, String.t(), float()}

  @typedoc """
  The least that one call must do: `:flops` in the given `:arithmetic`, and `:streamed` bytes of
  weights read for steps too short to hide that. `:tokens` are those that it reads or writes.
  """
  @type work :: %{
          optional(:flops) => number(),
          optional(:arithmetic) => :f32 | :bf16 | :int8,
          optional(:streamed) => number(),
          optional(:tokens) => pos_integer()
        }

  @type t :: %__MODULE__{
          class: atom(),
          name: atom(),
          inputs: [Input.t()] | (pos_integer() -> [Input.t()]),
          prepare: ([Nx.Tensor.t()] -> Call.t()),
          peers: [peer()],
          check: check(),
          fun: fun() | nil,
          work: work() | nil,
          targets: %{String.t() => number()}
        }

  @doc "The label of the main peer."
  @spec xla() :: String.t()
  def xla, do: @xla

  @doc "A program for each `name: inputs` entry, which jits that function of `module`."
  @spec jitted(atom(), module(), keyword([Input.t()])) :: [t()]
  def jitted(class, module, entries) do
    for {name, inputs} <- entries do
      fun = Function.capture(module, name, length(inputs))
      call = if System.get_env("EAGER") == "1", do: &Call.eager/2, else: &Call.jitted/2
      %__MODULE__{class: class, name: name, inputs: inputs, fun: fun, prepare: &call.(fun, &1)}
    end
  end

  @doc "As `jitted/3`, for a module with programs of several classes."
  @spec by_class(module(), keyword(keyword([Input.t()]))) :: [t()]
  def by_class(module, classes) do
    Enum.flat_map(classes, fn {class, entries} -> jitted(class, module, entries) end)
  end

  @doc "Whether a filter is the program's class or a part of its name. No filter matches all."
  @spec matches?(t(), [String.t()]) :: boolean()
  def matches?(_program, []), do: true

  def matches?(%__MODULE__{class: class, name: name}, filters) do
    "#{class}" in filters or String.contains?("#{name}", filters)
  end
end
