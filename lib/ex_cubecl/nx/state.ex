defmodule ExCubecl.State do
  @moduledoc """
  The tensors that an exported file carries from run to run, such as a language model's cache.

  `ExCubecl.state/1` makes one, and `ExCubecl.run/3` updates it in place. It serves every entry of
  its file on its device, from any process of this node, but one run at a time. A run that fails
  midway, or whose process is killed, loses the contents, and every later use is an error that says
  so. A `copy/1` from before is unharmed. The garbage collector frees it.
  """

  alias ExCubecl.{Backend, Device, Elements, Export, Native, Outcome, Pressure, Program}

  @derive {Inspect, only: [:device, :bytes]}
  @enforce_keys [:ref, :device, :bytes, :tensors]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          ref: reference(),
          device: Device.t(),
          bytes: non_neg_integer(),
          tensors: %{String.t() => Program.tensor_type()}
        }

  @doc "See `ExCubecl.state/1`."
  @spec new(Program.t()) :: ExCubecl.outcome(t())
  def new(program) do
    Outcome.of(fn ->
      unless is_struct(program, Program), do: Outcome.expected!("a program", program)
      {ref, tensors, bytes} = Native.state_new(program.ref)
      Pressure.expect(bytes)
      tensors = Map.new(tensors, &{&1.name, &1})
      {:ok, %__MODULE__{ref: ref, device: program.device, bytes: bytes, tensors: tensors}}
    end)
  end

  @doc """
  A state with the present contents of another, as for several replies to one prompt.

  The two share each tensor until a run updates it.
  """
  @spec copy(t()) :: ExCubecl.outcome(t())
  def copy(state) do
    Outcome.of(fn ->
      ref = Native.state_copy(ref!(state))
      Pressure.expect(state.bytes)
      {:ok, %{state | ref: ref}}
    end)
  end

  @doc "The present contents of one of its tensors, which later runs leave as they are."
  @spec read(t(), Export.name()) :: ExCubecl.outcome(Nx.Tensor.t())
  def read(state, name) do
    Outcome.of(fn ->
      name = Export.name!(name)
      storage = Native.state_read(ref!(state), name)
      {:ok, Backend.fill(Elements.template(state.tensors[name]), [storage], state.device)}
    end)
  end

  @doc false
  @spec ref!(t()) :: reference()
  def ref!(%__MODULE__{ref: ref}), do: ref
  def ref!(other), do: Outcome.expected!("a state from ExCubecl.state/1", other)
end
