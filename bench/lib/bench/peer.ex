defmodule Bench.Peer do
  @moduledoc """
  Drives the Python process in `peer/`, which holds XLA and the other peers.

  `BENCH_PYTHON` names the interpreter. A function is named as `"module.function"`.
  """

  use Agent

  alias Bench.{Graph, Input}
  alias Nx.Defn.Composite

  @project Path.expand("../..", __DIR__)

  @typedoc "A function bound to its arguments. XLA and each Python module keep only their latest."
  @type call :: String.t()

  @typedoc "An output's largest absolute difference from the peer's, and the peer's largest value."
  @type difference :: %{error: float(), scale: float()}

  @spec start_link(keyword()) :: Agent.on_start()
  def start_link(_opts \\ []), do: Agent.start_link(&open/0, name: __MODULE__)

  @doc "The version of each peer package."
  @spec versions() :: %{String.t() => String.t()}
  def versions, do: value(%{command: :versions})

  @doc "Downloads a Hugging Face repository, once, and gives its folder."
  @spec download(String.t()) :: Path.t()
  def download(repository), do: value(%{command: :download, repository: repository})

  @doc "Draws seeded values for the inputs."
  @spec generate([Input.t()]) :: [Nx.Tensor.t()]
  def generate(inputs),
    do: tensors(%{command: :generate, inputs: Enum.map(inputs, &Input.to_json/1)})

  @doc "A Python function's call. The options are its keyword arguments."
  @spec bind(String.t(), [Nx.Tensor.t()], keyword()) :: call()
  def bind(function, inputs, options \\ []),
    do: value(%{command: :bind, function: function, options: Map.new(options)}, inputs)

  @doc "XLA's call of an Nx function."
  @spec bind_graph(fun(), [Nx.Container.t()], Bench.Call.mode()) :: call()
  def bind_graph(fun, args, mode \\ :compiled) do
    body = %{command: :bind_graph, graph: Graph.record(fun, args), mode: mode}
    value(body, Composite.flatten_list(args))
  end

  @doc "The outputs of one call of a Python function, which replaces no bound call."
  @spec evaluate(String.t(), [Nx.Tensor.t()]) :: [Nx.Tensor.t()]
  def evaluate(function, inputs), do: tensors(%{command: :evaluate, function: function}, inputs)

  @spec outputs(call()) :: [Nx.Tensor.t()]
  def outputs(call), do: tensors(%{command: :outputs, call: call})

  @doc "Compares `actual` with the call's outputs. NumPy does the arithmetic, not the code on trial."
  @spec compare(call(), Nx.Container.t()) :: [difference()]
  def compare(call, actual) do
    differences = value(%{command: :compare, call: call}, leaves(actual))
    for %{"error" => error, "scale" => scale} <- differences, do: %{error: error, scale: scale}
  end

  @doc "XLA's count of the call's arithmetic, or 0."
  @spec flops(call()) :: number()
  def flops(call), do: value(%{command: :flops, call: call})

  @doc """
  What the peer can tell of its memory: `"peak_bytes"` planned for results and temporaries, and
  `"weight_bytes"`.
  """
  @spec figures(call()) :: %{String.t() => non_neg_integer()}
  def figures(call), do: value(%{command: :figures, call: call})

  @doc "Repeats the call, at least once, until the budget is spent. Gives each time, in ns."
  @spec sample(call(), non_neg_integer()) :: [non_neg_integer()]
  def sample(call, budget_ns), do: value(%{command: :sample, call: call, budget_ns: budget_ns})

  @doc "A container's tensors, in the order in which they are sent."
  @spec leaves(Nx.Container.t()) :: [Nx.Tensor.t()]
  def leaves(container), do: Composite.flatten_list([container])

  defp open do
    Port.open({:spawn_executable, System.fetch_env!("BENCH_PYTHON")}, [
      :binary,
      :exit_status,
      :nouse_stdio,
      packet: 4,
      args: ["-m", "peer"],
      cd: @project
    ])
  end

  defp value(body, tensors \\ []), do: body |> request(tensors) |> elem(0)
  defp tensors(body, tensors \\ []), do: body |> request(tensors) |> elem(1)

  defp request(body, tensors) do
    tensors = Enum.map(tensors, &Nx.devectorize(Nx.to_tensor(&1)))
    layouts = for t <- tensors, do: %{type: Nx.Type.to_string(t.type), shape: dimensions(t)}
    header = :json.encode(%{body: body, tensors: layouts})
    packet = [<<IO.iodata_length(header)::32>>, header | Enum.map(tensors, &Nx.to_binary/1)]

    <<size::32, header::binary-size(size), data::binary>> =
      Agent.get(__MODULE__, &exchange(&1, packet), :infinity)

    # The packet's binaries would keep the tensors' memory held for as long as the agent has them.
    :erlang.garbage_collect(Process.whereis(__MODULE__))

    case :json.decode(header) do
      %{"body" => %{"ok" => value}, "tensors" => layouts} -> {value, split(layouts, data)}
      %{"body" => %{"error" => traceback}} -> raise "the peer failed:\n#{traceback}"
    end
  end

  defp exchange(port, packet) do
    Port.command(port, packet)

    receive do
      {^port, {:data, reply}} -> reply
      {^port, {:exit_status, status}} -> raise "the peer exited with status #{status}"
    end
  end

  defp dimensions(%{shape: shape}), do: Tuple.to_list(shape)

  defp split([], <<>>), do: []

  defp split([%{"type" => type, "shape" => shape} | layouts], data) do
    template = Nx.template(List.to_tuple(shape), String.to_existing_atom(type))
    size = Nx.byte_size(template)
    <<bytes::binary-size(^size), rest::binary>> = data
    [bytes |> Nx.from_binary(template.type) |> Nx.reshape(template.shape) | split(layouts, rest)]
  end
end
