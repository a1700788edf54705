defmodule ExCubecl.Build.Cache do
  @moduledoc false
  # The built libraries that a user's projects share. An entry is a library after its own digest,
  # and appears whole or not at all, so builds need no lock. A damaged one is built again.

  alias ExCubecl.Build.Files

  @type key :: String.t()

  @entries 8

  @spec key(term()) :: key()
  def key(term) do
    term |> :erlang.term_to_binary([:deterministic]) |> digest() |> Base.encode16(case: :lower)
  end

  @doc "The library that is kept under this key, or else the one that `build` gives, which is kept."
  @spec fetch(key(), (-> binary())) :: binary()
  def fetch(key, build) do
    path = Path.join(folder(), key)

    with {:ok, <<expected::binary-32, library::binary>>} <- File.read(path),
         ^expected <- digest(library) do
      _ = File.touch(path)
      library
    else
      _missing_or_damaged -> tap(build.(), &keep(path, &1))
    end
  end

  defp keep(path, library) do
    Files.replace!(path, digest(library) <> library)
    others = for name <- File.ls!(folder()), do: Path.join(folder(), name)

    List.delete(others, path)
    |> Enum.sort_by(&:filelib.last_modified/1, :desc)
    |> Enum.drop(@entries - 1)
    |> Enum.each(&File.rm/1)
  rescue
    error in [File.Error, File.RenameError] ->
      Mix.shell().info(
        "Other projects will have to build ExCubecl's library again: #{Exception.message(error)}"
      )
  end

  defp folder do
    case System.get_env("XDG_CACHE_HOME", "") do
      "" -> Path.join(:filename.basedir(:user_cache, "ex_cubecl"), "libraries")
      home -> Path.join(home, "ex_cubecl/libraries")
    end
  end

  defp digest(bytes), do: :crypto.hash(:sha256, bytes)
end
