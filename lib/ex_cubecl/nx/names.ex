defmodule ExCubecl.Names do
  @moduledoc false
  # Names each tensor of a container by its path: the keys, fields and indices that lead to it, joined by dots.

  alias Nx.Defn.Composite
  alias Nx.Tensor, as: T

  @doc "In flattening order. A tensor that is in no container has an empty one."
  @spec paths(Nx.Container.t()) :: [String.t()]
  def paths(container) do
    # Makes each child differ from the others, so that it can be found among a struct's fields.
    {numbered, _count} =
      Composite.traverse(container, 0, &{%{Nx.to_tensor(&1) | data: &2}, &2 + 1})

    Enum.map(steps(numbered), &Enum.join(&1, "."))
  end

  @doc """
  Takes paths, each with the position of its argument, which comes first where a name would be
  empty or repeated. Names that are still the same, as for the keys `:a` and `"a"`, end in a number.
  """
  @spec distinct([{String.t(), non_neg_integer()}]) :: [String.t()]
  def distinct(paths) do
    counts = Enum.frequencies_by(paths, fn {path, position} -> own_name(path, position) end)

    {names, _taken} =
      Enum.map_reduce(paths, MapSet.new(), fn {path, position}, taken ->
        name = own_name(path, position)
        name = if path != "" and counts[name] > 1, do: "#{position}.#{path}", else: name
        name = untaken(name, taken, 1)
        {name, MapSet.put(taken, name)}
      end)

    names
  end

  defp own_name("", position), do: Integer.to_string(position)
  defp own_name(path, _position), do: path

  defp untaken(name, taken, count) do
    candidate = if count == 1, do: name, else: "#{name}~#{count}"
    if candidate in taken, do: untaken(name, taken, count + 1), else: candidate
  end

  defp steps(%T{}), do: [[]]

  defp steps(container) do
    for {key, child} <- children(container), rest <- steps(child), do: [step(key) | rest]
  end

  defp children(%_{} = struct) do
    fields = Map.new(Map.from_struct(struct), fn {field, child} -> {child, field} end)
    children = struct |> Nx.Container.reduce([], &[&1 | &2]) |> Enum.reverse()
    Enum.with_index(children, &{Map.get(fields, &1, &2), &1})
  end

  defp children(%{} = map), do: Enum.sort(map)
  defp children(tuple), do: tuple |> Tuple.to_list() |> Enum.with_index(&{&2, &1})

  defp step(key) when is_atom(key), do: step(Atom.to_string(key))
  defp step(key), do: if(is_binary(key) and String.printable?(key), do: key, else: inspect(key))
end
