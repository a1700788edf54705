defmodule Examples.Options do
  @moduledoc "The command line that the examples share: `[--device cpu|gpu] [--model FOLDER] [TEXT...]`."

  # The examples that use only buffers run without Nx.
  @compile {:no_warn_undefined, [Nx, Nx.Defn]}

  @doc "The chosen device."
  @spec device() :: :cpu | :gpu
  def device do
    {opts, _texts} = parse()
    Map.fetch!(%{"cpu" => :cpu, "gpu" => :gpu}, Keyword.get(opts, :device, "cpu"))
  end

  @doc "Makes ExCubecl the default backend and compiler on the chosen device."
  @spec use_device() :: :ok
  def use_device do
    device = device()
    Nx.global_default_backend({ExCubecl.Backend, device: device})
    Nx.Defn.global_default_options(compiler: ExCubecl, device: device)
    :ok
  end

  @doc "The folder given with `--model`, or else the named Hugging Face repository."
  @spec repository(String.t()) :: {:local | :hf, String.t()}
  def repository(name) do
    {opts, _texts} = parse()
    if folder = opts[:model], do: {:local, folder}, else: {:hf, name}
  end

  @doc "The texts on the command line, or else the defaults."
  @spec texts([String.t()]) :: [String.t()]
  def texts(defaults) do
    case parse() do
      {_opts, []} -> defaults
      {_opts, texts} -> texts
    end
  end

  defp parse, do: OptionParser.parse!(System.argv(), strict: [device: :string, model: :string])
end
