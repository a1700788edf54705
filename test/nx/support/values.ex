defmodule ExCubecl.Test.Values do
  @moduledoc "Runs a function in each of the ways that must agree, and compares tensors."

  import ExUnit.Assertions

  alias Nx.Defn.Composite

  @type mode :: :eager | :fused | :unfused

  @doc "The results of running eagerly, compiled, and compiled without optimisation."
  @spec each_way(function(), list(), term()) :: [{mode(), Nx.Container.t()}]
  def each_way(fun, args, device \\ :cpu) do
    backend = {ExCubecl.Backend, device: device}
    args = Enum.map(args, &Nx.backend_copy(&1, backend))

    [
      eager: Nx.with_default_backend(backend, fn -> apply(fun, args) end),
      fused: ExCubecl.jit_apply(fun, args, device: device),
      unfused: ExCubecl.jit_apply(fun, args, device: device, optimize: false)
    ]
  end

  @doc "Asserts that each way gives what Nx's own evaluator and binary backend give."
  @spec assert_like_nx(function(), list(), float()) :: :ok
  def assert_like_nx(fun, args, tolerance \\ 1.0e-5) do
    expected = Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator)
    for {mode, actual} <- each_way(fun, args), do: assert_close(actual, expected, tolerance, mode)
    :ok
  end

  @doc "Asserts that the containers' tensors have equal types, shapes and names, and close elements."
  @spec assert_close(Nx.Container.t(), Nx.Container.t(), float(), term()) :: :ok
  def assert_close(actual, expected, tolerance \\ 1.0e-5, context \\ nil) do
    assert Nx.to_template(actual) == Nx.to_template(expected)

    for {a, e} <- Enum.zip(Composite.flatten_list([actual]), Composite.flatten_list([expected])),
        do: assert_elements(elements(a), elements(e), tolerance, context)

    :ok
  end

  @doc """
  Integers and non-finite values must be equal. A float may be off by `tolerance` times its own size
  plus the mean size, which allows for a sum that cancels.
  """
  @spec assert_elements(list(), list(), float(), term()) :: :ok
  def assert_elements(actual, expected, tolerance, context) do
    assert length(actual) == length(expected)
    mean = Enum.reduce(expected, 0, &(size(&1) + &2)) / max(length(expected), 1)

    case first_difference(actual, expected, {tolerance, mean}, 0) do
      nil ->
        :ok

      {index, a, e} ->
        flunk("#{inspect(context)}: element #{index} is #{inspect(a)}, not #{inspect(e)}")
    end
  end

  @doc "As `Nx.to_flat_list/1`, which cannot read sub-byte types in every version."
  @spec elements(Nx.Tensor.t()) :: list()
  def elements(%{type: {:s, bits}} = tensor) when bits < 8,
    do: for(<<element::signed-size(^bits) <- Nx.to_binary(tensor)>>, do: element)

  def elements(%{type: {:u, bits}} = tensor) when bits < 8,
    do: for(<<element::size(^bits) <- Nx.to_binary(tensor)>>, do: element)

  def elements(tensor), do: Nx.to_flat_list(tensor)

  @doc "Seeded floats between -1 and 1, on the binary backend."
  @spec noise(tuple(), integer(), Nx.Type.short_t()) :: Nx.Tensor.t()
  def noise(shape, seed \\ 0, type \\ :f32) do
    for(index <- 1..Nx.size(shape), do: 2 * uniform({seed, shape, index}) - 1)
    |> Nx.tensor(type: type, backend: Nx.BinaryBackend)
    |> Nx.reshape(shape)
  end

  @doc "A number in [0, 1) that depends only on the term."
  @spec uniform(term()) :: float()
  def uniform(term), do: :erlang.phash2(term, 2 ** 32) / 2 ** 32

  defp first_difference([a | actual], [e | expected], bounds, index) do
    if a == e or close?(a, e, bounds),
      do: first_difference(actual, expected, bounds, index + 1),
      else: {index, a, e}
  end

  defp first_difference([], [], _bounds, _index), do: nil

  defp close?(%Complex{} = a, %Complex{} = e, {tolerance, mean}) do
    bounds = {tolerance, mean + size(e)}
    Enum.all?([{a.re, e.re}, {a.im, e.im}], fn {a, e} -> a == e or close?(a, e, bounds) end)
  end

  defp close?(a, e, {tolerance, mean}),
    do: is_float(a) and is_number(e) and abs(a - e) <= tolerance * (abs(e) + mean)

  defp size(%Complex{re: re, im: im}), do: max(size(re), size(im))
  defp size(number), do: if(is_number(number), do: abs(number), else: 0)
end
