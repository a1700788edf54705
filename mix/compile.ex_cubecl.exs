for name <- ~w(files target cargo cache), do: Code.require_file("#{name}.exs", __DIR__)

defmodule Mix.Tasks.Compile.ExCubecl do
  @moduledoc false
  # Puts the NIF in the build's `priv`. It comes from the machine's cache, or else from cargo,
  # optimised in every Mix environment.

  use Mix.Task.Compiler

  alias ExCubecl.Build.{Cache, Cargo, Files, Target}

  @impl true
  @spec run([String.t()]) :: {:ok | :noop, []}
  def run(_args) do
    cargo = Cargo.find!(gpu?: Application.get_env(:ex_cubecl, :gpu, true))
    folder = System.get_env("CARGO_TARGET_DIR", "")

    # Whoever names a folder for a checkout is working on it, and shares it with cargo's other
    # commands. A fetched dependency stays out of it, as other versions may have been built there.
    library =
      if folder != "" and Mix.Project.config()[:build_scm] == Mix.SCM.Path,
        do: Cargo.build!(cargo, Path.expand(folder), []),
        else: cached_library(cargo)

    destination = Path.join([Mix.Project.app_path(), "priv", Target.nif_name(cargo.target)])
    {Files.replace!(destination, library), []}
  end

  defp cached_library(cargo) do
    sources = sources(".")
    settings = Cache.key(Cargo.settings(cargo))
    # All Mix environments share it. Cargo overlooks some settings, such as the linker's version.
    folder =
      Path.expand("../ex_cubecl_cargo/#{String.slice(settings, 0, 8)}", Mix.Project.build_path())

    Cache.fetch(Cache.key({settings, sources}), fn -> build_copy(cargo, sources, folder) end)
  end

  # Cargo tells sources apart only by modification time. In a copy, a file is as new as its last
  # change, and nothing is built that the cache's key leaves out.
  defp build_copy(cargo, sources, folder) do
    copy = Path.join(folder, "sources")

    for {path, _} <- Map.drop(sources(copy), Map.keys(sources)),
        do: File.rm(Path.join(copy, path))

    for {path, contents} <- sources, do: Files.replace!(Path.join(copy, path), contents)

    arguments = ["--locked", "--manifest-path", Path.join(copy, "Cargo.toml")]
    library = Cargo.build!(cargo, folder, arguments ++ Target.stripping(cargo.target))

    if sources(copy) == sources,
      do: library,
      else: Mix.raise("ExCubecl's sources changed while they were being built. Compile again.")
  end

  defp sources(root), do: Files.read_all(root, ~w(Cargo.toml Cargo.lock native))
end
