defmodule Bench.Input do
  @moduledoc "Describes a program's input. The peer draws the values, and both sides get them."

  @enforce_keys [:shape, :type, :distribution]
  defstruct @enforce_keys

  @type t :: %__MODULE__{shape: tuple(), type: atom(), distribution: distribution()}
  @type distribution :: [atom() | number()] | (-> [number()])

  @doc "Normally distributed values around zero."
  @spec normal(tuple(), atom(), number()) :: t()
  def normal(shape, type \\ :f32, deviation \\ 1), do: new(shape, type, [:normal, deviation])

  @doc "A kernel whose last axis is its output, scaled so that activations keep their size."
  @spec weights(tuple(), atom()) :: t()
  def weights(shape, type \\ :f32) do
    fan_in = Tuple.product(shape) / elem(shape, tuple_size(shape) - 1)
    normal(shape, type, fan_in ** -0.5)
  end

  @doc "Uniformly distributed f32 values."
  @spec uniform(tuple(), number(), number()) :: t()
  def uniform(shape, low, high), do: new(shape, :f32, [:uniform, low, high])

  @doc "Uniformly distributed integers."
  @spec integers(tuple(), Range.t(), atom()) :: t()
  def integers(shape, range, type \\ :s32) do
    new(shape, type, [:integers, range.first, range.last])
  end

  @doc "Well-conditioned, symmetric, positive definite matrices."
  @spec positive_definite(tuple(), atom()) :: t()
  def positive_definite(shape, type \\ :f32), do: new(shape, type, [:positive_definite])

  @doc "The values that `fun` gives, once they are needed."
  @spec given(tuple(), atom(), (-> [number()])) :: t()
  def given(shape, type, fun), do: new(shape, type, fun)

  @doc "A key for `Nx.Random`."
  @spec key() :: t()
  def key, do: integers({2}, 0..1_000_000, :u32)

  @doc "The type of the first input and the first distinct shapes, such as `f32 64x8, 8`."
  @spec describe([t()]) :: String.t()
  def describe([first | _] = inputs) do
    shapes = inputs |> Enum.map(& &1.shape) |> Enum.uniq() |> Enum.take(2)
    "#{first.type} " <> Enum.map_join(shapes, ", ", &Enum.join(Tuple.to_list(&1), "x"))
  end

  @doc "As `peer/tensors.py` reads it."
  @spec to_json(t()) :: map()
  def to_json(%__MODULE__{shape: shape, type: type, distribution: distribution}) do
    distribution = if is_function(distribution), do: [:given, distribution.()], else: distribution
    %{shape: Tuple.to_list(shape), type: type, distribution: distribution}
  end

  defp new(shape, type, distribution) do
    %__MODULE__{shape: shape, type: type, distribution: distribution}
  end
end
