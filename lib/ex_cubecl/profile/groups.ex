defmodule ExCubecl.Profile.Groups do
  @moduledoc false
  # Gathers like kernels, such as one product in each of a model's blocks, and names what they share.

  alias ExCubecl.Profile

  @doc "Slowest first."
  @spec of([Profile.kernel()]) :: [Profile.group()]
  def of(kernels) do
    kernels
    |> Enum.filter(&(&1.calls > 0))
    |> Enum.group_by(&likeness/1)
    |> Enum.map(fn {_likeness, alike} -> group(alike) end)
    |> Enum.sort_by(& &1.nanoseconds, :desc)
  end

  @doc """
  A few patterns that cover the names. `*` stands for a number that varies, and braces for a choice.

      iex> ExCubecl.Profile.Groups.patterns(~w(b.0.up.w b.1.up.w b.0.gate.w b.1.gate.w))
      ["b.*.{up,gate}.w"]
  """
  @spec patterns([String.t()]) :: [String.t()]
  def patterns(names) do
    outline = &String.replace(&1, ~r/\d+/, "0")

    numbered =
      for alike <- in_order(Enum.uniq(names), outline) do
        alike
        |> Enum.map(&String.split(&1, ~r/\d+/, include_captures: true))
        |> Enum.zip_with(&if(length(Enum.uniq(&1)) == 1, do: hd(&1), else: "*"))
        |> Enum.join()
        |> String.split(".")
      end

    for alike <- in_order(numbered, &{length(&1), hd(&1), List.last(&1)}),
        do: choice(alike, [], [])
  end

  # The work after a product takes little of its time.
  defp likeness(%{flops: 0} = kernel), do: {kernel.kind, kernel.device, kernel.shapes, kernel.ops}
  defp likeness(kernel), do: {kernel.kind, kernel.device, kernel.shapes, kernel.flops}

  defp group([first | _] = kernels) do
    sum = fn amount -> kernels |> Enum.map(amount) |> Enum.sum() end
    time = sum.(& &1.nanoseconds)
    rate = &if(&1 > 0 and time > 0, do: &1 / time)

    %{
      kind: first.kind,
      device: first.device,
      shapes: first.shapes,
      ops: first.ops,
      layers: kernels |> Enum.flat_map(& &1.layers) |> Enum.uniq(),
      reads: kernels |> Enum.flat_map(&List.wrap(main_read(&1.reads))) |> Enum.uniq(),
      kernels: length(kernels),
      calls: sum.(& &1.calls),
      nanoseconds: time,
      gflops: rate.(sum.(&(&1.flops * &1.calls))),
      gigabytes_per_second: rate.(sum.(&(&1.bytes * &1.calls)))
    }
  end

  # A tensor with a name of its own is likelier to be a weight.
  defp main_read(reads),
    do: Enum.find(reads, List.first(reads), &(not String.starts_with?(&1, "argument ")))

  defp in_order(items, key) do
    groups = Enum.group_by(items, key)
    for key <- items |> Enum.map(key) |> Enum.uniq(), do: groups[key]
  end

  # Takes off the steps that all the paths begin or end with.
  defp choice([only], [], []), do: Enum.join(only, ".")

  defp choice(paths, heads, tails) do
    shared? = &(Enum.all?(paths, fn path -> length(path) > 1 end) and one?(paths, &1))

    cond do
      shared?.(&hd/1) ->
        choice(Enum.map(paths, &tl/1), heads ++ [hd(hd(paths))], tails)

      shared?.(&List.last/1) ->
        choice(Enum.map(paths, &Enum.drop(&1, -1)), heads, [List.last(hd(paths)) | tails])

      true ->
        Enum.join(heads ++ ["{#{Enum.map_join(paths, ",", &Enum.join(&1, "."))}}" | tails], ".")
    end
  end

  defp one?(paths, step), do: match?([_], Enum.uniq_by(paths, step))
end
