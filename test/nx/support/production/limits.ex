defmodule ExCubecl.Production.Limits do
  @moduledoc false
  # Requests that are too large, and ones that are only very large.

  alias __MODULE__.Loop
  alias ExCubecl.Backend

  @doc "How each impossible request ends, and then how a small one does."
  def too_large(device) do
    one = Nx.tensor(1.0, backend: {Backend, device: device})
    jit = &ExCubecl.jit_apply(&1, [one], device: device)

    requests = [
      terabyte: fn -> Nx.broadcast(one, {250_000, 1_000_000}) end,
      eager: fn -> Nx.broadcast(one, {25_000, 1_000_000}) end,
      result: fn -> jit.(&Nx.broadcast(&1, {25_000, 1_000_000})) end,
      temporary: fn ->
        jit.(&Nx.sort(Nx.add(Nx.iota({25_000, 1_000_000}), &1), axis: 1)[0][0])
      end,
      overflow: fn -> Nx.broadcast(one, {2 ** 40, 2 ** 40}) end,
      huge_axis: fn -> jit.(&Nx.broadcast(&1, {2 ** 70})) end,
      nesting: fn -> nested(device, 200) end,
      small: fn -> Nx.add(one, one) end
    ]

    Map.new(requests, fn {name, request} -> {name, outcome(request)} end)
  end

  @doc "Adds its argument to itself, in a chain of so many ops."
  def chain(device, count) do
    chain = fn x -> Enum.reduce(1..count, x, fn _, sum -> Nx.add(sum, x) end) end
    Nx.to_flat_list(ExCubecl.jit_apply(chain, [Nx.tensor([1, 2])], device: device))
  end

  @doc "The sum of so many arguments, and of as many results."
  def arguments(device, count) do
    arguments = List.to_tuple(for n <- 1..count, do: Nx.tensor([n]))

    both = fn arguments ->
      list = Tuple.to_list(arguments)
      {Enum.reduce(list, &Nx.add/2), List.to_tuple(Enum.map(list, &Nx.negate/1))}
    end

    {sum, negated} = ExCubecl.jit_apply(both, [arguments], device: device)

    {Nx.to_flat_list(sum),
     negated |> Tuple.to_list() |> Enum.flat_map(&Nx.to_flat_list/1) |> Enum.sum()}
  end

  @doc "Counts the bodies of so many nested loops, each of which runs once."
  def nested(device, depth),
    do: Nx.to_number(ExCubecl.jit_apply(&nest(&1, depth), [0], device: device))

  defp nest(count, 0), do: count

  defp nest(count, depth) do
    Loop.once(count, body: &nest(Nx.add(&1, 1), depth - 1))
  end

  defp outcome(request) do
    request.()
    :ok
  rescue
    error in ExCubecl.Error -> error.reason
  end

  defmodule Loop do
    @moduledoc false
    import Nx.Defn

    # Only the data shows that it runs once, so the compiler cannot unroll it.
    defn once(count, opts) do
      {count, _start} =
        while({count, start = count}, count == start, do: {opts[:body].(count), start})

      count
    end
  end
end
