defmodule ExCubecl.InstallTest do
  # Runs `mix compile` on projects whose library is a few lines, which say how they were built.
  use ExUnit.Case, async: true

  @moduletag timeout: :timer.minutes(5)

  @arm "aarch64-unknown-linux-gnu"
  @arm_compiler System.find_executable("aarch64-linux-gnu-gcc")
  {arm_std, _status} = System.cmd("rustc", ~w(--print target-libdir --target #{@arm}))

  @no_arm not (File.dir?(String.trim(arm_std)) and @arm_compiler != nil) &&
            "it needs aarch64-linux-gnu-gcc, and Rust's target #{@arm}"

  # ExUnit's own folders have names too long for Windows's linker.
  setup do
    folder = Path.expand("tmp/#{Base.encode16(:rand.bytes(4))}")
    on_exit(fn -> File.rm_rf!(folder) end)
    %{tmp_dir: folder}
  end

  test "a second project takes the first one's library, and a damaged one is built again", c do
    [first, second] = for name <- ~w(first second), do: project(c, name)
    assert compile(first) =~ "Compiling excubecl-nif"
    refute compile(second) =~ "Compiling"
    assert library(second) == library(first)

    [entry] = entries(c)
    File.write!(entry, binary_part(File.read!(entry), 0, 1000))
    assert compile(second) =~ "Compiling excubecl-nif"
    assert library(second) =~ "version 1"
    assert File.read!(entry) =~ library(second)
  end

  test "other sources, features, flags or configuration give another library", c do
    project = project(c, "project")
    compile(project)
    assert library(project) =~ "with a GPU"

    # Cargo would take a file this old for unchanged.
    write_source(project, "version 2")
    File.touch!(Path.join(project, "native/nif/src/lib.rs"), {{2001, 1, 1}, {0, 0, 0}})
    compile(project)
    assert library(project) =~ "version 2"

    compile(project, [{"RUSTFLAGS", "--cfg flagged"}])
    assert library(project) =~ "with a flag"

    write(project, "config/config.exs", "import Config\nconfig :ex_cubecl, gpu: false")
    compile(project)
    refute library(project) =~ ~r/with a (GPU|flag)/

    write(project, ".cargo/config.toml", "build.rustflags = '--cfg flagged'")
    compile(project)
    assert library(project) =~ "with a flag"
  end

  test "builds at the same time leave one whole entry, and only the latest eight stay", c do
    for age <- 1..9 do
      write(cache(c), "old#{age}", "")
      File.touch!(Path.join(cache(c), "old#{age}"), {{2020 - age, 1, 1}, {0, 0, 0}})
    end

    projects = for name <- ~w(first second third), do: project(c, name)
    projects |> Enum.map(&Task.async(fn -> compile(&1) end)) |> Task.await_many(:infinity)
    for project <- projects, do: assert(library(project) =~ "version 1")

    assert [<<_key::binary-64>> | old] = Enum.map(entries(c), &Path.basename/1)
    assert old == Enum.map(1..7, &"old#{&1}")
    refute compile(project(c, "fourth")) =~ "Compiling"
  end

  test "a cache that cannot be written does not stop the build", c do
    write(c.tmp_dir, "cache", "a file")
    project = project(c, "project")
    assert compile(project) =~ "Other projects will have to build"
    assert library(project) =~ "version 1"
  end

  test "a checkout with CARGO_TARGET_DIR is built there, and not cached", c do
    project = project(c, "project")
    compile(project, [{"CARGO_TARGET_DIR", Path.join(c.tmp_dir, "shared")}])
    assert library(project) =~ "version 1"
    assert Enum.sort(File.ls!(c.tmp_dir)) == ~w(project shared)
  end

  test "a fetched dependency stays out of CARGO_TARGET_DIR", c do
    fetched = project(c, "fetched")
    author = ~w(-c user.name=Test -c user.email=test@example.com -c commit.gpgsign=false)

    for command <- [~w(init), ~w(add .), author ++ ~w(commit -m Start)],
        do: {_, 0} = System.cmd("git", command, cd: fetched, stderr_to_stdout: true)

    app = Path.join(c.tmp_dir, "app")

    write(app, "mix.exs", """
    defmodule App do
      use Mix.Project
      def project, do: [app: :app, version: "0.1.0", deps: [{:ex_cubecl, git: #{inspect(fetched)}}]]
    end
    """)

    mix(app, ~w(do deps.get + compile), [{"CARGO_TARGET_DIR", Path.join(c.tmp_dir, "shared")}])
    assert library(app) =~ "version 1"
    assert Enum.sort(File.ls!(c.tmp_dir)) == ~w(app cache fetched)
  end

  @tag skip: @no_arm
  test "Nerves and CARGO_BUILD_TARGET get a library for Arm, after one for the host", c do
    project = project(c, "project")
    shared = {"CARGO_TARGET_DIR", Path.join(c.tmp_dir, "shared")}

    nerves = [
      {"CROSSCOMPILE", String.trim_trailing(@arm_compiler, "-gcc")},
      {"CC", @arm_compiler}
    ]

    cargo = [
      {"CARGO_BUILD_TARGET", @arm},
      {"CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", @arm_compiler}
    ]

    for {host, cross} <- [{[], nerves}, {[shared], [shared | cargo]}] do
      compile(project, host)
      compile(project, cross)
      assert <<0x7F, "ELF", _::binary-14, 183::little-16, _::binary>> = library(project)
    end
  end

  defp project(%{tmp_dir: folder}, name) do
    project = Path.join(folder, name)

    write(project, "mix.exs", """
    Code.require_file(#{inspect(Path.expand("mix/compile.ex_cubecl.exs"))})

    defmodule StandIn do
      use Mix.Project
      def project, do: [app: :ex_cubecl, version: "0.1.0", compilers: [:ex_cubecl, :app]]
    end
    """)

    write(project, "Cargo.toml", """
    [workspace]

    [package]
    name = "excubecl-nif"
    edition = "2024"
    rust-version = "1.95"

    [lib]
    path = "native/nif/src/lib.rs"
    crate-type = ["cdylib"]

    [features]
    default = ["gpu"]
    gpu = []
    """)

    write(project, "Cargo.lock", """
    version = 4

    [[package]]
    name = "excubecl-nif"
    version = "0.0.0"
    """)

    write_source(project, "version 1")
    project
  end

  defp write_source(project, version) do
    write(project, "native/nif/src/lib.rs", """
    #![allow(unexpected_cfgs)]
    #[unsafe(no_mangle)] pub static VERSION: &str = "#{version}";
    #[cfg(feature = "gpu")] #[unsafe(no_mangle)] pub static GPU: &str = "with a GPU";
    #[cfg(flagged)] #[unsafe(no_mangle)] pub static FLAG: &str = "with a flag";
    """)
  end

  defp write(folder, name, contents) do
    path = Path.join(folder, name)
    File.mkdir_p!(Path.dirname(path))
    File.write!(path, contents)
  end

  defp compile(project, env \\ []), do: mix(project, ["compile"], env)

  defp mix(project, arguments, env) do
    unset = ~w(CARGO_TARGET_DIR MIX_BUILD_PATH MIX_BUILD_ROOT MIX_ENV MIX_EXS RUSTFLAGS)

    env =
      Map.new(unset, &{&1, nil})
      |> Map.put("XDG_CACHE_HOME", Path.join(Path.dirname(project), "cache"))
      |> Map.merge(Map.new(env))

    options = [cd: project, env: env, stderr_to_stdout: true]
    {output, status} = System.cmd("mix", arguments, options)
    assert status == 0, output
    output
  end

  defp library(project) do
    priv = Path.join(project, "_build/dev/lib/ex_cubecl/priv")
    assert [name] = File.ls!(priv)
    File.read!(Path.join(priv, name))
  end

  defp cache(%{tmp_dir: folder}), do: Path.join(folder, "cache/ex_cubecl/libraries")

  defp entries(context),
    do: for(name <- Enum.sort(File.ls!(cache(context))), do: Path.join(cache(context), name))
end
