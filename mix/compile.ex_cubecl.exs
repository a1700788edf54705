defmodule Mix.Tasks.Compile.ExCubecl do
  @moduledoc false
  # Builds the NIF with cargo, optimised in every Mix environment, and installs it in the build's
  # `priv`. Cargo decides what is stale.

  use Mix.Task.Compiler

  @impl true
  def run(_args) do
    cargo = cargo!()
    gpu? = Application.get_env(:ex_cubecl, :gpu, true)
    {target, stripping} = target_folder()
    built = Path.join([target, "release", built_name()])
    unless File.exists?(built), do: Mix.shell().info(first_build_notice(gpu?))

    features = if gpu?, do: [], else: ["--no-default-features"]

    arguments =
      ~w(build --release --package excubecl-nif --target-dir) ++ [target | features ++ stripping]

    case System.cmd(cargo, arguments, into: progress(), stderr_to_stdout: true, lines: 1024) do
      {_, 0} -> install(built, Path.join([Mix.Project.app_path(), "priv", loaded_name()]))
      {_, _} -> Mix.raise("cargo could not build ExCubecl's native library; its errors are above")
    end
  end

  # All Mix environments share one folder. Checkouts do not, because cargo tells their sources
  # apart only by modification time. Whoever names a folder is developing, and keeps the symbols
  # that a profiler needs, which are nearly a third of the library.
  defp target_folder do
    if folder = System.get_env("CARGO_TARGET_DIR") do
      {Path.expand(folder), []}
    else
      {Path.expand("../ex_cubecl_cargo", Mix.Project.build_path()),
       ["--config", "profile.release.package.excubecl-nif.strip=true"]}
    end
  end

  defp first_build_notice(false),
    do: "Building ExCubecl's native library, which takes minutes the first time."

  defp first_build_notice(true),
    do: first_build_notice(false) <> " `config :ex_cubecl, gpu: false` saves most of them."

  defp cargo! do
    [_, needed] = Regex.run(~r/rust-version = "(.+)"/, File.read!("Cargo.toml"))
    advice = "ExCubecl needs Rust #{needed} or later, from https://rustup.rs, but"
    cargo = System.find_executable("cargo") || Mix.raise("#{advice} cargo is not on the PATH.")
    {banner, _status} = System.cmd(cargo, ["--version"], stderr_to_stdout: true)

    case Regex.run(~r/^cargo (\d+\.\d+\.\d+)/m, banner) do
      [_, found] ->
        if Version.match?(found, ">= #{needed}.0"),
          do: cargo,
          else: Mix.raise("#{advice} the cargo on the PATH is #{found}.")

      nil ->
        Mix.raise("#{advice} `cargo --version` says: #{String.trim(banner)}")
    end
  end

  defp progress do
    %Mix.Shell{
      callback: fn line -> unless line =~ ~r/^\s*Finished /, do: Mix.shell().info(line) end
    }
  end

  # Renames into place, because overwriting a library crashes any VM that has it loaded.
  defp install(built, destination) do
    library = File.read!(built)

    if File.read(destination) == {:ok, library} do
      {:noop, []}
    else
      partial = "#{destination}.#{System.pid()}"
      File.mkdir_p!(Path.dirname(destination))
      File.write!(partial, library)
      File.rename!(partial, destination)
      {:ok, []}
    end
  end

  defp built_name do
    case :os.type() do
      {:win32, _} -> "excubecl_nif.dll"
      {:unix, :darwin} -> "libexcubecl_nif.dylib"
      {:unix, _} -> "libexcubecl_nif.so"
    end
  end

  defp loaded_name,
    do: if(match?({:win32, _}, :os.type()), do: "excubecl_nif.dll", else: "excubecl_nif.so")
end
