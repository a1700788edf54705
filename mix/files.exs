defmodule ExCubecl.Build.Files do
  @moduledoc false
  # Reads and writes files that other builds, or running VMs, may be using.

  @doc "The contents of these files and folders, by path. Hidden files and cargo's output are left out."
  @spec read_all(Path.t(), [Path.t()]) :: %{Path.t() => binary()}
  def read_all(root, paths), do: paths |> Enum.flat_map(&read(root, &1)) |> Map.new()

  defp read(root, path) do
    full = Path.join(root, path)

    cond do
      File.regular?(full) ->
        [{path, File.read!(full)}]

      File.dir?(full) ->
        for name <- File.ls!(full),
            name != "target" and not String.starts_with?(name, "."),
            file <- read(root, Path.join(path, name)),
            do: file

      true ->
        []
    end
  end

  @doc """
  Gives the file these contents, unless it has them. Nobody sees a part of them, and a VM that has
  the old ones loaded keeps them.
  """
  @spec replace!(Path.t(), binary()) :: :ok | :noop
  def replace!(path, contents) do
    if File.read(path) == {:ok, contents} do
      :noop
    else
      File.mkdir_p!(Path.dirname(path))
      partial = hidden_beside(path, "partial")

      try do
        File.write!(partial, contents)
        with {:error, _in_use} <- File.rename(partial, path), do: displace!(partial, path)
        remove_displaced(Path.dirname(path))
      after
        File.rm(partial)
      end
    end
  end

  # Windows can rename a loaded library, but can neither replace nor delete it.
  defp displace!(partial, path) do
    File.rename!(path, hidden_beside(path, "displaced"))
    File.rename!(partial, path)
  end

  defp remove_displaced(folder) do
    for name <- File.ls!(folder),
        Path.extname(name) == ".displaced",
        do: File.rm_rf(Path.join(folder, name))

    :ok
  end

  # Process ids would not do, as containers that share a folder repeat them.
  defp hidden_beside(path, extension),
    do: Path.join(Path.dirname(path), ".#{Base.encode16(:rand.bytes(8))}.#{extension}")
end
