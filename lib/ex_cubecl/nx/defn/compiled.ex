defmodule ExCubecl.Defn.Compiled do
  @moduledoc false
  # A traced function with its program, and the further programs that other calls of it need.
  #
  # Nx shows a compiler only types and shapes. So the device of the arguments, and the forms of those that
  # are quantised, are known only in a call. The program is for the first call's; the others are cached.

  alias ExCubecl.{Backend, Cache, Device, Format, Names, Program, Quantized}
  alias ExCubecl.Defn.{Closure, Options, Tracer}
  alias Nx.Defn.Composite
  alias Nx.Tensor, as: T

  @enforce_keys [:positions, :output, :callbacks]
  defstruct @enforce_keys ++ [:program, forms: [], echoes: []]

  @typedoc """
  See `t:ExCubecl.Defn.Tracer.traced/0`. `:echoes` are the quantised inputs that are also results, which
  the program leaves out, each after its place among those.
  """
  @type t :: %__MODULE__{
          positions: [non_neg_integer()],
          output: Nx.Container.t(),
          callbacks: tuple(),
          program: Program.t() | nil,
          forms: Quantized.forms(),
          echoes: [{non_neg_integer(), non_neg_integer()}]
        }

  @typedoc "All that compiling needs. A program has it as a binary, which is not copied out of the cache."
  @type source :: %{
          trace: tuple(),
          results: [non_neg_integer()],
          inputs: [String.t()],
          layers: [{non_neg_integer(), String.t()}],
          optimize: boolean(),
          precision: Program.precision()
        }

  @doc "Each tensor among the parameters, with a name for people."
  @spec named(function(), [term()]) :: [{String.t(), T.t()}]
  def named(closure, vars) do
    paths =
      for {var, position} <- Enum.zip(vars, Closure.positions(closure, length(vars))),
          path <- Names.paths(var),
          do: {path, position}

    keyed = Names.distinct(Enum.reject(paths, &positional?/1))
    {labels, []} = Enum.map_reduce(paths, keyed, &label/2)
    Enum.zip(labels, Composite.flatten_list(vars))
  end

  @doc "Traces it, and gives it with no program yet. `opts` are for the tracer."
  @spec trace(function(), [term()], [{String.t(), T.t()}], Options.t(), keyword()) ::
          {t(), source()}
  def trace(fun, vars, named, options, opts \\ []) do
    traced = Tracer.trace(fun, vars, [hooks: Map.keys(options.hooks)] ++ opts)
    named = List.to_tuple(named)

    source = %{
      trace: traced.trace,
      results: elem(traced.trace, 2),
      inputs: for(position <- traced.positions, do: elem(elem(named, position), 0)),
      layers: traced.layers,
      optimize: options.optimize,
      precision: options.precision
    }

    {struct!(__MODULE__, Map.take(traced, @enforce_keys)), source}
  end

  @doc "Gives it a program for these inputs. With `echoes: false`, the program gives every result."
  @spec place(t(), source(), [T.t()], Device.t() | nil, Program.about(), keyword()) :: t()
  def place(compiled, %{trace: trace} = source, tensors, device, about, opts \\ []) do
    forms = Quantized.among(tensors)
    dense = {elem(trace, 0), elem(trace, 1), source.results}

    {trace, echoes} =
      if forms != [] and Keyword.get(opts, :echoes, true),
        do: Quantized.without_echoes(dense, forms),
        else: {dense, []}

    trace = Quantized.taking(trace, forms)
    device = device || Backend.device(tensors)
    program = Program.compile(trace, device, source.optimize, source.precision, about)
    program = %{program | source: :erlang.term_to_binary(%{source | trace: trace})}
    %{compiled | program: program, forms: forms, echoes: echoes}
  end

  @doc "It with the program that these inputs need, on this node. With no device, on theirs."
  @spec fit(t(), [T.t()], Device.t() | nil) :: t()
  def fit(compiled, tensors, device) do
    case misfit(compiled, tensors, device) do
      nil -> compiled
      key -> Map.merge(compiled, Cache.fetch(Cache.Functions, key, refit(compiled, tensors, key)))
    end
  end

  @doc "Whether `fit/3` would compile nothing."
  @spec fitted?(t(), [T.t()], Device.t() | nil) :: boolean()
  def fitted?(compiled, tensors, device) do
    key = misfit(compiled, tensors, device)
    key == nil or Cache.peek(Cache.Functions, key) != nil
  end

  @doc "The arguments that it reads, each made once."
  @spec tensors(t(), [(-> T.t())]) :: [T.t()]
  def tensors(compiled, arguments), do: made(compiled.positions, List.to_tuple(arguments))

  defp made([position | rest], arguments),
    do: [elem(arguments, position).() | made(rest, arguments)]

  defp made([], _arguments), do: []

  defp misfit(%{program: %{ref: ref, device: placed}, forms: forms}, tensors, device) do
    case {device || Backend.device(tensors), Quantized.among(tensors)} do
      {^placed, ^forms} when node(ref) == node() -> nil
      {device, forms} -> {ref, device, forms}
    end
  end

  defp refit(%{program: first} = compiled, tensors, {ref, device, forms}) do
    fn ->
      changes = [
        node(ref) != node() && "it is called on another node",
        device != first.device &&
          "its arguments went from #{Format.device(first.device)} to #{Format.device(device)}",
        forms != compiled.forms && "its arguments are quantised differently"
      ]

      about = %{function: first.function, changes: Enum.filter(changes, & &1)}
      source = :erlang.binary_to_term(first.source)
      placed = place(compiled, source, tensors, Device.resolve(device: device), about)
      {Map.take(placed, [:program, :forms, :echoes]), placed.program.bytes}
    end
  end

  defp positional?({<<first, _rest::binary>>, _position}), do: first in ?0..?9
  defp positional?({"", _position}), do: true

  defp label({path, position} = place, keyed) do
    cond do
      not positional?(place) -> {Format.one_line(hd(keyed)), tl(keyed)}
      path == "" -> {"argument #{position}", keyed}
      true -> {"argument #{position}.#{Format.one_line(path)}", keyed}
    end
  end
end
