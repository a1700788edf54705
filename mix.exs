Code.require_file("mix/compile.ex_cubecl.exs", __DIR__)

defmodule ExCubecl.MixProject do
  use Mix.Project

  @deps [
    {:nx, "~> 0.12 or ~> 1.0", []},
    {:telemetry, "~> 1.0", []},
    {:kino, "~> 0.14", optional: true},
    {:credo, "~> 1.7", only: :tools},
    {:ex_doc, "~> 0.36", only: :tools}
  ]

  def project do
    [
      app: :ex_cubecl,
      name: "ExCubecl",
      description: "A fusing Nx compiler and backend for CPUs and GPUs, written in Rust",
      version: "0.2.0",
      elixir: "~> 1.17",
      compilers: [:ex_cubecl | Mix.compilers()],
      elixirc_paths: usable(source_paths(Mix.env())),
      test_paths: usable(["test/ex_cubecl", "test/nx"]),
      deps: deps(),
      package: package(),
      docs: docs()
    ]
  end

  def cli, do: [preferred_envs: [credo: :tools, docs: :tools]]

  def application do
    installed =
      for {app, _requirement, opts} <- @deps,
          nx_source() == :installed and opts[:only] in [nil, Mix.env()] and installed?(app),
          do: if(opts[:optional], do: {app, :optional}, else: app)

    [mod: {ExCubecl.Application, []}, extra_applications: [:logger, :crypto | installed]]
  end

  defp deps do
    # The package lists its dependencies however Nx is found on the machine that builds it.
    if nx_source() == :hex or match?(["hex." <> _ | _], System.argv()), do: @deps, else: []
  end

  defp package do
    [
      licenses: ["Apache-2.0"],
      links: %{},
      files: ~w(lib mix native docs mix.exs Cargo.toml Cargo.lock README.md CHANGELOG.md LICENSE)
    ]
  end

  defp docs do
    groups =
      for {group, pages} <- [
            Guides:
              ~w(getting_started.md installing.md tour.livemd tensors.md profiling.md quantization.md from_exla.md gpu.md buffers.md),
            Deploying: ~w(production.md export.md apps.md mobile.md),
            Reference: ~w(numerics.md performance.md format.md architecture.md)
          ],
          do: {group, Enum.map(pages, &"docs/#{&1}")}

    [
      main: "readme",
      extras: ["README.md", "CHANGELOG.md" | Enum.flat_map(groups, &elem(&1, 1))],
      groups_for_extras: groups,
      assets: %{"docs/images" => "images"},
      groups_for_modules: [
        "Looking inside": [ExCubecl.Explanation, ExCubecl.Profile, ExCubecl.Telemetry],
        Buffers: [ExCubecl.Buffer, ExCubecl.Command, ExCubecl.Pipeline, ExCubecl.NIF],
        "Programs as files": [
          ExCubecl.Export,
          ExCubecl.State,
          ExCubecl.Program,
          ExCubecl.Recording
        ]
      ]
    ]
  end

  defp source_paths(:test), do: source_paths(:prod) ++ ["test/support", "test/nx/support"]
  defp source_paths(_env), do: ["lib/ex_cubecl.ex" | Path.wildcard("lib/ex_cubecl/*")]

  # Everything that needs Nx is in a folder named `nx`.
  defp usable(paths) do
    paths = Enum.filter(paths, &File.exists?/1)
    if nx_source() == :none, do: Enum.reject(paths, &("nx" in Path.split(&1))), else: paths
  end

  defp nx_source do
    cond do
      System.get_env("EX_CUBECL_NX") == "none" -> :none
      installed?(:nx) -> :installed
      true -> :hex
    end
  end

  # Looks in the folders, because Mix adds to and prunes the code path as it goes.
  defp installed?(app) do
    separator = if match?({:win32, _}, :os.type()), do: ";", else: ":"
    folders = String.split(System.get_env("ERL_LIBS", ""), separator, trim: true)

    Enum.any?([:code.lib_dir() | folders], fn folder ->
      Path.wildcard(Path.join(folder, "{#{app},#{app}-*}/ebin/#{app}.app")) != []
    end)
  end
end
