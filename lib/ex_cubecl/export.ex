defmodule ExCubecl.Export do
  @moduledoc """
  Exported files, without Nx. `ExCubecl.export/4`, `ExCubecl.load/2` and `ExCubecl.run/2` are the
  same on tensors.

      program = ExCubecl.Recording.load("scale.graph")
      :ok = ExCubecl.Export.write(program, [nil, <<2.0::float-32-native>>], "scale.excubecl")

      {:ok, loaded} = ExCubecl.Export.load("scale.excubecl")
      [result] = ExCubecl.Recording.run(loaded, [<<1.5::float-32-native>>])
  """

  alias ExCubecl.{Device, Native, Outcome, Program}

  @typedoc "The stored elements of a weight, or `nil` for an input of the file."
  @type frozen :: reference() | binary() | nil

  @doc """
  Writes the function that a program was compiled from, with one of `frozen` for each input.

  Takes the options `:devices` and `:optimize` of `ExCubecl.export/4`. The file has the program's
  precision.
  """
  @spec write(Program.t(), [frozen()], Path.t(), keyword()) :: ExCubecl.outcome()
  def write(%Program{ref: ref}, frozen, path, opts \\ []) do
    Outcome.of(fn ->
      opts = Keyword.validate!(Outcome.options!(opts), devices: [:cpu], optimize: true)
      Native.file_export(ref, frozen, opts[:devices], opts[:optimize], path!(path))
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

  defp path!(path) when is_binary(path) or is_list(path), do: IO.chardata_to_string(path)
  defp path!(other), do: Outcome.expected!("a path", other)
end
