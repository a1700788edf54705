defmodule ExCubecl.AheadOfTime do
  @moduledoc false
  # `ExCubecl.Export` on Nx's functions and tensors.

  alias ExCubecl.{Backend, Elements, Export, Outcome, Program, Quantized, Storage, Type}
  alias ExCubecl.Defn.{Capture, Tracer}
  alias Nx.Tensor, as: T

  @spec export(function(), list(), Path.t(), keyword()) :: ExCubecl.outcome()
  def export(fun, args, path, opts) do
    Outcome.of(fn ->
      {own, opts} = Keyword.split(Outcome.options!(opts), [:devices, :optimize])
      {vars, fun, arguments, opts} = Capture.call(fun, args, opts)
      hooks = Map.keys(Keyword.get(opts, :hooks, %{}))
      %{trace: trace} = Tracer.trace(fun, vars, all_inputs: true, hooks: hooks)
      tensors = Enum.map(arguments, & &1.())
      trace = Quantized.taking(trace, Quantized.among(tensors))
      frozen = Enum.map(tensors, &frozen/1)
      Export.write(Program.compile(trace, :cpu, true, Program.precision(opts)), frozen, path, own)
    end)
  end

  # The clauses for bad arguments pass `Outcome.of/1` a function that only raises.
  @dialyzer {:no_return, run: 2}
  @spec run(Program.t(), [T.t()]) :: ExCubecl.outcome([T.t()])
  def run(%Program{} = program, tensors) when is_list(tensors) do
    Outcome.of(fn ->
      %{inputs: inputs, outputs: outputs} = Program.signature(program)
      results = Program.run(program, arguments(tensors, Enum.map(inputs, &template/1)))
      outputs = outputs |> Enum.map(&template/1) |> List.to_tuple()
      {:ok, outputs |> Backend.fill(results, program.device) |> Tuple.to_list()}
    end)
  end

  def run(%Program{}, other),
    do: Outcome.of(fn -> Outcome.expected!("a list of tensors", other) end)

  def run(other, _tensors), do: Outcome.of(fn -> Outcome.expected!("a program", other) end)

  defp frozen(%T{data: %Nx.TemplateBackend{}}), do: nil

  defp frozen(tensor) do
    with ref when is_reference(ref) and node(ref) != node() <- Backend.argument(tensor),
         do: Storage.to_binary(ref)
  end

  defp arguments(tensors, templates) when length(tensors) != length(templates),
    do: raise(ArgumentError, "expected #{length(templates)} inputs, got #{length(tensors)}")

  defp arguments(tensors, templates) do
    for {{tensor, template}, index} <- Enum.with_index(Enum.zip(tensors, templates)) do
      tensor = Nx.to_tensor(tensor)

      if Elements.tensor_type(tensor) != Elements.tensor_type(template) do
        raise ArgumentError,
              "expected input #{index} to be #{describe(template)}, got #{describe(tensor)}"
      end

      Backend.argument(Backend.decoded(tensor))
    end
  end

  defp describe(tensor), do: Type.describe(tensor.type, Elements.shape(tensor))

  defp template(%{dtype: dtype, complex: complex?, shape: shape}) do
    # Nx.template/2 refuses an empty shape, which a function can still take and give.
    %T{
      type: Type.from_stored(dtype, complex?),
      shape: List.to_tuple(shape),
      names: Enum.map(shape, fn _size -> nil end),
      data: %Nx.TemplateBackend{}
    }
  end
end
