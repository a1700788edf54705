defmodule Bench.Programs.Libraries do
  @moduledoc """
  What the classes that call real libraries share. `LARGE=1` gives them ten times the samples,
  pixels or rows.
  """

  alias Bench.{Call, Input, Program}

  @typedoc "A name, the inputs and a function of them, with a tolerance if it needs its own."
  @type entry :: {atom(), [Input.t()], fun()} | {atom(), [Input.t()], fun(), float()}

  @doc "A length, as it is or ten times over."
  @spec scaled(pos_integer()) :: pos_integer()
  def scaled(usual), do: if(System.get_env("LARGE") == "1", do: 10 * usual, else: usual)

  @doc "A program for each entry, which jits its function."
  @spec programs(atom(), [entry()]) :: [Program.t()]
  def programs(class, entries), do: Enum.map(entries, &program(class, &1))

  defp program(class, {name, inputs, fun, tolerance}),
    do: %{program(class, {name, inputs, fun}) | check: {:within, tolerance}}

  defp program(class, {name, inputs, fun}),
    do: %Program{class: class, name: name, inputs: inputs, prepare: &Call.jitted(fun, &1)}
end
