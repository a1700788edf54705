defmodule ExCubecl.Build.Target do
  @moduledoc false
  # The system that the NIF is for, and what cargo must be told to build for it.

  @enforce_keys [:triple, :host]
  defstruct [:triple, :host, :linker, :sysroot]

  @type t :: %__MODULE__{
          triple: String.t(),
          host: String.t(),
          linker: Path.t() | nil,
          sysroot: Path.t() | nil
        }
  @type env :: %{String.t() => String.t()}

  @architectures %{"aarch64" => "aarch64", "riscv64" => "riscv64gc", "x86_64" => "x86_64"}

  @doc "The system that cargo's variable names, or else that of Nerves's compiler, or else the host."
  @spec detect!(String.t(), env()) :: t()
  def detect!(host, env) do
    env = Map.reject(env, &match?({_name, ""}, &1))
    linker = env["CROSSCOMPILE"] && cross_compiler!(env["CC"] || "#{env["CROSSCOMPILE"]}-gcc")
    triple = env["CARGO_BUILD_TARGET"] || (linker && triple_of!(linker)) || host
    %__MODULE__{triple: triple, host: host, linker: linker, sysroot: env["NERVES_SDK_SYSROOT"]}
  end

  defp cross_compiler!(name) do
    System.find_executable(name) ||
      Mix.raise("CROSSCOMPILE is set, but ExCubecl cannot find the C compiler #{name}.")
  end

  defp triple_of!(compiler) do
    {answer, _status} = System.cmd(compiler, ["-dumpmachine"], stderr_to_stdout: true)

    case Regex.run(~r/^(\w+)-(?:\w+-)?linux-(gnu|musl)$/, answer) do
      [_, architecture, libc] when is_map_key(@architectures, architecture) ->
        "#{@architectures[architecture]}-unknown-linux-#{libc}"

      _other ->
        Mix.raise(
          "ExCubecl runs only on 64-bit systems, and #{compiler} builds for " <>
            "#{String.trim(answer)}. If that is one, set CARGO_BUILD_TARGET to Rust's name for it."
        )
    end
  end

  @doc "Cargo's arguments, and the variables to add to `env`."
  @spec cargo_options(t(), env()) :: {[String.t()], env()}
  def cargo_options(target, env) do
    # Naming the host would move its build away from those of cargo's other commands.
    naming = if target.triple == target.host, do: [], else: ["--target", target.triple]
    {arguments, variables} = add_rustflags(target.triple, rustflags(target), env)
    {naming ++ arguments, Map.merge(variables, linker_variable(target, env))}
  end

  # Rust links musl statically unless it is told not to, and then makes no shared library.
  defp rustflags(%{triple: triple, sysroot: sysroot}) do
    if(triple =~ "-musl", do: ["-Ctarget-feature=-crt-static"], else: []) ++
      if(sysroot, do: ["-Clink-arg=--sysroot=#{sysroot}"], else: [])
  end

  # Cargo takes its flags from the first of these places that has any.
  defp add_rustflags(_triple, [], _env), do: {[], %{}}

  defp add_rustflags(_triple, flags, %{"CARGO_ENCODED_RUSTFLAGS" => given}),
    do: {[], encoded(String.split(given, "\x1F", trim: true) ++ flags)}

  defp add_rustflags(_triple, flags, %{"RUSTFLAGS" => given}),
    do: {[], encoded(String.split(given) ++ flags)}

  defp add_rustflags(triple, flags, _env),
    do: {["--config", "target.#{triple}.rustflags=#{inspect(flags)}"], %{}}

  defp encoded(flags), do: %{"CARGO_ENCODED_RUSTFLAGS" => Enum.join(flags, "\x1F")}

  defp linker_variable(target, env) do
    name = "CARGO_TARGET_#{target.triple}_LINKER" |> String.upcase() |> String.replace("-", "_")
    if target.linker && !env[name], do: %{name => target.linker}, else: %{}
  end

  @doc """
  Cargo's arguments to drop the symbols, which are nearly a third of the library. macOS 27 refuses
  some libraries that Rust has stripped (rust-lang/rust#157750).
  """
  @spec stripping(t()) :: [String.t()]
  def stripping(%{triple: triple}) do
    if triple =~ "-apple-",
      do: [],
      else: ["--config", "profile.release.package.excubecl-nif.strip=true"]
  end

  @doc "The file that the target's VM looks for."
  @spec nif_name(t()) :: String.t()
  def nif_name(%{triple: triple}),
    do: if(triple =~ "-windows-", do: "excubecl_nif.dll", else: "excubecl_nif.so")
end
