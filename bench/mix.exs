defmodule Bench.MixProject do
  # The benchmarks, the model checks and the examples share this project, so that the
  # library itself depends on none of the model packages.
  use Mix.Project

  @packages [
    axon: "~> 0.8.1",
    bumblebee: "~> 0.7.0",
    nx: "~> 0.12",
    nx_image: "~> 0.1.2",
    nx_signal: "~> 0.2.0",
    polaris: "~> 0.1",
    scholar: "~> 0.4.2"
  ]

  def project do
    [
      app: :bench,
      version: "0.1.0",
      elixir: "~> 1.17",
      elixirc_paths: if(models?(), do: ["lib", "models"], else: ["lib"]),
      deps: [{:ex_cubecl, path: ".."} | if(installed?(:nx), do: [], else: @packages)]
    ]
  end

  def application do
    [extra_applications: [:logger | Enum.filter(Keyword.keys(@packages), &installed?/1)]]
  end

  defp models?, do: installed?(:bumblebee) or not installed?(:nx)

  # Looks at ERL_LIBS and not at the code path, which Mix changes as it goes.
  defp installed?(app) do
    "ERL_LIBS"
    |> System.get_env("")
    |> String.split(":", trim: true)
    |> Enum.any?(&(Path.wildcard("#{&1}/*/ebin/#{app}.app") != []))
  end
end
