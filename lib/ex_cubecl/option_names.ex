defmodule ExCubecl.OptionNames do
  @moduledoc false
  # Refuses an option whose name is nearly one of ours. Any other is let through, as Nx and libraries
  # hand their own options on to the compiler.

  @ours ~w(device client device_id optimize precision hooks cache debug lazy_transfers max_concurrency)a

  @doc "`more` are the further names that the caller takes."
  @spec check!(keyword(), [atom()]) :: :ok
  def check!(opts, more \\ [])
  def check!([], _more), do: :ok
  def check!([{name, _value} | opts], more) when name in @ours, do: check!(opts, more)

  def check!([{name, _value} | opts], more) when is_atom(name) do
    # Comparing spellings takes longer than a small call.
    key = {__MODULE__, name, more}

    unless :persistent_term.get(key, false) do
      unless name in more, do: refuse_near_miss!(name, more ++ @ours)
      :persistent_term.put(key, true)
    end

    check!(opts, more)
  end

  def check!(other, _more), do: ExCubecl.Outcome.expected!("options as a keyword list", other)

  defp refuse_near_miss!(name, names) do
    spelling = name |> Atom.to_string() |> String.downcase()
    {edits, nearest} = names |> Enum.map(&{edits(spelling, "#{&1}"), "#{&1}"}) |> Enum.min()

    # A wrong letter is two edits, and a long name may have two of those.
    if edits <= if(byte_size(nearest) > 8, do: 4, else: 2),
      do: raise(ArgumentError, "unknown option #{inspect(name)}. Did you mean :#{nearest}?")
  end

  defp edits(a, b) do
    Enum.sum(
      for {edit, text} <- String.myers_difference(a, b), edit != :eq, do: String.length(text)
    )
  end
end
