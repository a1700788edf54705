defmodule ExCubecl.Defn.Changes do
  @moduledoc false
  # Says in words how one call of a function differs from another, as far as compiling goes.

  alias ExCubecl.Defn.{Closure, Options}
  alias ExCubecl.{Type, Versions}
  alias Nx.Tensor, as: T

  @typedoc """
  An outline of a call, which holds none of its data. The hashes of the closure and of the arguments'
  types cover what the rest leaves out.
  """
  @type call :: %{
          closure: integer(),
          signature: integer(),
          settings: Options.settings(),
          tensors: [{String.t(), T.t()}],
          captured: [String.t()]
        }

  @listed 4
  @max_captured 64
  @max_items 8
  @max_depth 4

  @doc "Takes the closure, its key in the cache, and each traced tensor with its name."
  @spec outline(function(), {term(), term(), Options.settings()}, [{String.t(), T.t()}]) :: call()
  def outline(closure, {identity, signature, settings}, tensors) do
    %{
      closure: :erlang.phash2(identity, 2 ** 32),
      signature: :erlang.phash2(signature, 2 ** 32),
      settings: settings,
      tensors: for({name, tensor} <- tensors, do: {name, %{tensor | data: nil}}),
      captured: closure |> captured(@max_depth) |> Enum.take(@max_captured)
    }
  end

  @spec between(call(), call()) :: [String.t(), ...]
  def between(same, same), do: ["nothing differs, but its program was not in the cache"]

  def between(old, new) do
    changes = arguments(old, new) ++ closure(old, new) ++ options(old.settings, new.settings)

    case Enum.split(changes, @listed) do
      {first, []} -> first
      {first, rest} -> first ++ ["and #{length(rest)} more"]
    end
  end

  defp arguments(%{signature: same}, %{signature: same}), do: []

  defp arguments(%{tensors: old}, %{tensors: new}) do
    {before, now} = {Map.new(old), Map.new(new)}

    changed =
      for {name, tensor} <- new, before[name] != tensor do
        if before[name],
          do: "#{name} went from #{describe(before[name])} to #{describe(tensor)}",
          else: "#{name} is new"
      end

    gone = for {name, _tensor} <- old, not is_map_key(now, name), do: "#{name} is gone"
    with [] <- changed ++ gone, do: ["an argument's container changed, though not its tensors"]
  end

  defp closure(%{closure: same}, %{closure: same}), do: []

  defp closure(%{captured: old}, %{captured: new}) do
    tensor = Enum.find(new, &String.starts_with?(&1, "a tensor"))

    case for {was, is} <- Enum.zip(old, new), was != is, uniq: true, do: "from #{was} to #{is}" do
      [] -> ["a captured value changed#{if tensor, do: ", perhaps #{tensor}"}"]
      [change] -> ["a captured value or option went #{change}"]
      [change | _others] -> ["several captured values or options changed, one #{change}"]
    end
  end

  defp options(old, new) do
    settings = [~w(device optimize precision hooks), Tuple.to_list(old), Tuple.to_list(new)]

    for {name, was, is} <- Enum.zip(settings),
        was != is,
        do: "the option :#{name} went from #{inspect(was)} to #{inspect(is)}"
  end

  defp describe(%T{type: type, shape: shape, names: names, vectorized_axes: axes} = tensor) do
    details = [
      Enum.any?(names) && "named #{inspect(names)}",
      axes != [] && "vectorized as #{inspect(axes)}",
      Versions.donatable?(tensor) && "donatable"
    ]

    Enum.join([Type.describe(type, shape) | Enum.filter(details, & &1)], " ")
  end

  defp captured(_fun, 0), do: []

  defp captured(fun, depth) do
    fun
    |> Closure.captured()
    |> Enum.take(@max_captured)
    |> Enum.flat_map(&if(is_function(&1), do: captured(&1, depth - 1), else: [brief(&1, 2)]))
  end

  # Shows only numbers and atoms, as anything else may be large, or not for a log.
  defp brief(term, _depth) when is_number(term) or is_atom(term), do: inspect(term)

  defp brief(%T{type: {kind, _bits}} = tensor, _depth) when kind != :tuple,
    do: "a tensor of #{describe(tensor)}"

  defp brief(%module{}, _depth), do: "a #{inspect(module)}"
  defp brief(map, _depth) when is_map(map), do: "a map of #{map_size(map)}"
  defp brief(binary, _depth) when is_binary(binary), do: "a binary of #{byte_size(binary)} bytes"

  defp brief(tuple, depth) when depth > 0 and tuple_size(tuple) <= @max_items,
    do: "{#{Enum.map_join(Tuple.to_list(tuple), ", ", &brief(&1, depth - 1))}}"

  defp brief(list, depth) when depth > 0 and length(list) <= @max_items,
    do: "[#{Enum.map_join(list, ", ", &item(&1, depth - 1))}]"

  defp brief(list, _depth) when length(list) > @max_items, do: "a list of #{length(list)}"
  defp brief(_other, _depth), do: "a term"

  defp item({key, value}, depth) when is_atom(key), do: "#{key}: #{brief(value, depth)}"
  defp item(term, depth), do: brief(term, depth)
end
