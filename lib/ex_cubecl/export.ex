defmodule ExCubecl.Export do
  @moduledoc """
  Exported files, without Nx. `ExCubecl.export/4`, `ExCubecl.load/2` and `ExCubecl.run/3` are the
  same on tensors.

      program = ExCubecl.Recording.load("scale.graph")
      :ok = ExCubecl.Export.write(program, [nil, <<2.0::float-32-native>>], "scale.excubecl")

      {:ok, loaded} = ExCubecl.Export.load("scale.excubecl")
      [result] = ExCubecl.Recording.run(loaded, [<<1.5::float-32-native>>])
  """

  alias ExCubecl.{Device, Native, Outcome, Program, Type}

  @default_entry "main"

  @typedoc "The stored elements of a weight, or `nil` for an input of the file."
  @type frozen :: reference() | binary() | nil

  @typedoc "Of an entry, an input or an output."
  @type name :: String.t() | atom()

  @typedoc "An input or an output. `:state` is whether an `ExCubecl.state/1` holds it."
  @type tensor :: %{name: String.t(), type: ExCubecl.type(), shape: tuple(), state: boolean()}

  @typedoc "By the name of each entry, its inputs and outputs in their flat order."
  @type description :: %{String.t() => %{inputs: [tensor()], outputs: [tensor()]}}

  @doc """
  Writes the function that a program was compiled from, with one of `frozen` for each input.

  Takes the options `:devices` and `:optimize` of `ExCubecl.export/4`. The file has the program's
  precision, and its inputs and outputs are named by their positions.
  """
  @spec write(Program.t(), [frozen()], Path.t(), keyword()) :: ExCubecl.outcome()
  def write(%Program{} = program, frozen, path, opts \\ []) do
    Outcome.of(fn ->
      opts = Keyword.validate!(Outcome.options!(opts), [:devices, :state, optimize: true])
      {optimize?, opts} = Keyword.pop!(opts, :optimize)
      write_entries!([{@default_entry, program, frozen, nil, optimize?}], path, opts)
    end)
  end

  @doc "Verifies a file, and maps its weights. Takes the option `:device`."
  @spec load(Path.t(), keyword()) :: ExCubecl.outcome(Program.t())
  def load(path, opts \\ []) do
    Outcome.of(fn ->
      device = Device.resolve(Outcome.options!(opts))
      {:ok, Program.build(device, fn -> Native.file_load(path!(path), device) end)}
    end)
  end

  @doc """
  One entry of a loaded file, as a program that shares its weights.

  It runs, and joins a pipeline, with no further choice of entry.
  """
  @spec entry(Program.t(), name()) :: ExCubecl.outcome(Program.t())
  def entry(program, name), do: Outcome.of(fn -> {:ok, entry!(program, name)} end)

  @doc "See `ExCubecl.describe/1`."
  @spec describe(Program.t()) :: ExCubecl.outcome(description())
  def describe(program) do
    Outcome.of(fn ->
      {:ok,
       Map.new(entries!(program), fn %{name: name, inputs: inputs, outputs: outputs} ->
         {name, %{inputs: Enum.map(inputs, &tensor/1), outputs: Enum.map(outputs, &tensor/1)}}
       end)}
    end)
  end

  @doc false
  @spec default_entry() :: String.t()
  def default_entry, do: @default_entry

  @doc false
  # The names are those of the inputs and of the outputs, or `nil` for their positions.
  @spec write_entries!([entry], Path.t(), keyword()) :: :ok
        when entry: {name(), Program.t(), [frozen()], names, optimize? :: boolean()},
             names: {[String.t()], [String.t()]} | nil
  def write_entries!(entries, path, opts) do
    state = opts[:state] |> List.wrap() |> Enum.map(&name!/1)

    entries =
      for {name, program, frozen, names, optimize?} <- entries,
          do: {name!(name), program.ref, frozen, names, optimize?}

    Native.file_export(entries, Keyword.get(opts, :devices, [:cpu]), state, path!(path))
  end

  @doc false
  # With no name, the only entry.
  @spec entry!(Program.t(), name() | nil) :: Program.t()
  def entry!(program, name) do
    entries = entries!(program)
    names = Enum.map_join(entries, ", ", & &1.name)

    entry =
      case entries do
        [only] when name == nil ->
          only

        _several when name == nil ->
          raise ArgumentError,
                "the file has several entries, so choose one of #{names} with :entry"

        _any ->
          Enum.find(entries, &(&1.name == name!(name))) ||
            raise ArgumentError, "there is no entry #{inspect(name)}: expected one of #{names}"
      end

    %{program | ref: entry.ref, result_bytes: entry.result_bytes, entries: [entry]}
  end

  @doc false
  @spec name!(name()) :: String.t()
  def name!(name) when is_binary(name), do: name
  def name!(name) when is_atom(name), do: Atom.to_string(name)
  def name!(other), do: Outcome.expected!("a name as a string or an atom", other)

  # A recording is like a file of one entry.
  defp entries!(%Program{entries: [], ref: ref, result_bytes: bytes} = program) do
    [
      Map.merge(Program.signature(program), %{name: @default_entry, ref: ref, result_bytes: bytes})
    ]
  end

  defp entries!(%Program{entries: entries}), do: entries
  defp entries!(other), do: Outcome.expected!("a program", other)

  defp tensor(%{name: name, state: state?, dtype: dtype, complex: complex?, shape: shape}) do
    type = Type.from_stored(dtype, complex?)
    %{name: name, type: type, shape: List.to_tuple(shape), state: state?}
  end

  defp path!(path) when is_binary(path) or is_list(path), do: IO.chardata_to_string(path)
  defp path!(other), do: Outcome.expected!("a path", other)
end
