defmodule ExCubecl.Outcome do
  @moduledoc false
  # Refuses bad arguments, and turns exceptions into the `{:error, message}` of the interfaces that never raise.

  @doc "What `fun` gives, or the message of its exception."
  @spec of((-> result)) :: result | {:error, String.t()} when result: term()
  def of(fun) do
    fun.()
  rescue
    exception -> {:error, Exception.message(exception)}
  end

  @spec options!(term()) :: keyword()
  def options!(opts),
    do: if(Keyword.keyword?(opts), do: opts, else: expected!("options as a keyword list", opts))

  @doc "Raises, saying what was expected in place of `term`."
  @spec expected!(String.t(), term()) :: no_return()
  def expected!(what, term) do
    raise ArgumentError, "expected #{what}, got: #{inspect(term, limit: 10, printable_limit: 80)}"
  end
end
