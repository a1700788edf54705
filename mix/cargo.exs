defmodule ExCubecl.Build.Cargo do
  @moduledoc false
  # Finds cargo, runs it, and says what besides the sources decides the library that it builds.

  alias ExCubecl.Build.Target

  @enforce_keys [:path, :gpu?, :target, :arguments, :env]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          path: Path.t(),
          gpu?: boolean(),
          target: Target.t(),
          arguments: [String.t()],
          env: Target.env()
        }

  # How the names start of the variables that cargo, rustc and linkers take settings from.
  @settings ~w(CARGO_BUILD_ CARGO_ENCODED_ CARGO_INCREMENTAL CARGO_PROFILE_ CARGO_TARGET_
               CARGO_UNSTABLE_ RUSTC RUSTFLAGS MACOSX_ SDKROOT LD_RUN_PATH LIBRARY_PATH NIX_LDFLAGS)
  @not_settings ~w(CARGO_BUILD_JOBS CARGO_TARGET_DIR)

  @spec find!(gpu?: boolean()) :: t()
  def find!(gpu?: gpu?) do
    {path, host} = recent_cargo!()
    target = Target.detect!(host, System.get_env())
    {arguments, env} = Target.cargo_options(target, System.get_env())
    arguments = if gpu?, do: arguments, else: ["--no-default-features" | arguments]
    %__MODULE__{path: path, gpu?: gpu?, target: target, arguments: arguments, env: env}
  end

  defp recent_cargo! do
    [_, needed] = Regex.run(~r/rust-version = "(.+)"/, File.read!("Cargo.toml"))
    advice = "ExCubecl needs Rust #{needed} or later, from https://rustup.rs, but"
    path = System.find_executable("cargo") || Mix.raise("#{advice} cargo is not on the PATH.")
    banner = output(path, ["--version", "--verbose"])

    case Regex.run(~r/^cargo (\d+\.\d+\.\d+).*^host: (\S+)/ms, banner) do
      [_, found, host] ->
        if Version.match?(found, ">= #{needed}.0"),
          do: {path, host},
          else: Mix.raise("#{advice} the cargo on the PATH is #{found}.")

      nil ->
        Mix.raise("#{advice} `cargo --version` says: #{String.trim(banner)}")
    end
  end

  @doc "A term that changes with the features, the target, the flags or the tools."
  @spec settings(t()) :: term()
  def settings(cargo) do
    variables =
      for {name, value} <- Enum.sort(Map.merge(System.get_env(), cargo.env)),
          String.starts_with?(name, @settings) and name not in @not_settings,
          do: "#{name}=#{value}"

    flags = cargo.arguments ++ Target.stripping(cargo.target) ++ variables ++ configuration()
    rustc = System.get_env("RUSTC", "rustc")

    # A home folder may be shared by machines with other processors, or other C libraries.
    processor =
      if Enum.any?(flags, &(&1 =~ "target-cpu=native")),
        do: output(rustc, ~w(--print cfg -Ctarget-cpu=native))

    {flags, processor, output(rustc, ["-vV"]), output(cargo.target.linker || "cc", ["--version"]),
     output("getconf", ["GNU_LIBC_VERSION"])}
  end

  # The contents of the files that cargo reads its configuration from.
  defp configuration do
    above = File.cwd!() |> Path.split() |> Enum.scan(&Path.join(&2, &1)) |> Enum.reverse()
    home = System.get_env("CARGO_HOME") || Path.expand("~/.cargo")

    for folder <- Enum.map(above, &Path.join(&1, ".cargo")) ++ [home],
        name <- ~w(config config.toml),
        {:ok, contents} <- [File.read(Path.join(folder, name))],
        uniq: true,
        do: contents
  end

  defp output(program, arguments) do
    if path = System.find_executable(program),
      do: path |> System.cmd(arguments, stderr_to_stdout: true) |> elem(0)
  end

  @doc "Builds in `folder`, and gives the library's bytes."
  @spec build!(t(), Path.t(), [String.t()]) :: binary()
  def build!(cargo, folder, arguments) do
    unless File.dir?(Path.join(folder, "release")), do: Mix.shell().info(notice(cargo.gpu?))

    command =
      ~w(build --release --package excubecl-nif --message-format json-render-diagnostics) ++
        ["--target-dir", folder | cargo.arguments ++ arguments]

    lines = %Mix.Shell{callback: &follow/1}
    options = [env: cargo.env, into: lines, lines: 1024, stderr_to_stdout: true]

    case {System.cmd(cargo.path, command, options), Process.delete(__MODULE__)} do
      {{_, 0}, library} when is_binary(library) -> File.read!(library)
      _ -> Mix.raise("cargo could not build ExCubecl's native library; its errors are above")
    end
  end

  # Shows cargo's progress, and notes where it puts the library, which its configuration may move.
  defp follow(~s({"reason":) <> _ = line) do
    with %{"target" => %{"name" => "excubecl_nif"}, "filenames" => paths} <- :json.decode(line) do
      Process.put(__MODULE__, Enum.find(paths, &(Path.extname(&1) in ~w(.so .dylib .dll))))
    end
  end

  defp follow(line), do: unless(line =~ ~r/^\s*Finished /, do: Mix.shell().info(line))

  defp notice(false),
    do: "Building ExCubecl's native library, which takes minutes the first time."

  defp notice(true), do: notice(false) <> " `config :ex_cubecl, gpu: false` saves about half."
end
