defmodule Bench.Kit do
  @moduledoc """
  Records the benchmarks that are timed beside XLA, for a machine with no BEAM: `make kit`.
  `peer/recorded.py` times them there.

  A model's weights stay behind. The kit has the range of each, from which it makes up others.
  """

  alias Bench.{Call, Graph, Input, Peer, Program}

  # A tensor of so few elements may be a counter or a key, and is kept as it is.
  @kept_size 16

  @doc "Writes the programs that `filters` choose, as for `Bench.main/1`, to `folder`."
  @spec main([String.t()]) :: :ok
  def main([folder | filters]) do
    Nx.global_default_backend(ExCubecl.Backend)
    {:ok, _pid} = Peer.start_link()

    entries =
      for {program, number} <- Enum.with_index(Bench.select(filters)),
          is_list(program.inputs) and List.keymember?(program.peers, :xla, 1),
          # A process for each, which frees its model.
          entry <- Task.await(Task.async(fn -> record(program, folder, number) end), :infinity),
          do: entry

    File.write!(Path.join(folder, "programs.json"), :json.encode(entries))
    IO.puts("Recorded #{length(entries)} programs")
  end

  defp record(program, folder, number) do
    case call(program) do
      {%Call{options: nil}, _inputs} ->
        []

      {call, inputs} ->
        name = "#{number}-#{program.name}"
        :ok = ExCubecl.Recording.record(call.fun, call.args, Path.join(folder, "#{name}.graph"))
        inputs = Enum.map(inputs, &to_json(&1, folder))
        peer = :json.encode(%{inputs: inputs, graph: Graph.record(call.fun, call.args)})
        File.write!(Path.join(folder, "#{name}.json.gz"), :zlib.gzip(peer))

        [
          %{
            name: name,
            class: program.class,
            label: "#{program.name} #{Input.describe(program.inputs)}",
            precision: Keyword.get(call.options, :precision, :exact),
            tolerance: tolerance(program.check)
          }
        ]
    end
  end

  # The call, and an input or a tensor for each of its arguments' tensors.
  defp call(%Program{fun: nil} = program) do
    tensors = Peer.generate(program.inputs)
    call = program.prepare.(tensors)
    drawn = Enum.zip(tensors, program.inputs)

    inputs =
      for tensor <- Peer.leaves(List.to_tuple(call.args)) do
        case List.keyfind(drawn, tensor, 0) do
          {_tensor, input} -> input
          nil -> made_up(tensor)
        end
      end

    {call, inputs}
  end

  defp call(%Program{fun: fun, inputs: inputs}),
    do: {Call.jitted(fun, Enum.map(inputs, &Nx.template(&1.shape, &1.type))), inputs}

  # Evenly spread, with the tensor's mean and deviation as far as its range allows. So a variance
  # stays positive, and activations keep roughly their size.
  defp made_up(tensor) do
    if Nx.Type.float?(tensor.type) and Nx.size(tensor) > @kept_size do
      values = Nx.as_type(tensor, :f32)

      [mean, deviation, least, greatest] =
        for measure <- [:mean, :standard_deviation, :reduce_min, :reduce_max],
            do: Nx.to_number(apply(Nx, measure, [values]))

      reach = deviation * :math.sqrt(3)
      input = Input.uniform(tensor.shape, max(mean - reach, least), min(mean + reach, greatest))
      %{input | type: Nx.Type.to_string(tensor.type)}
    else
      tensor
    end
  end

  defp to_json(%Input{distribution: values} = input, folder) when is_function(values),
    do: values.() |> Nx.tensor(type: input.type) |> Nx.reshape(input.shape) |> to_json(folder)

  defp to_json(%Input{} = input, _folder), do: Input.to_json(input)

  # Programs that have the same data share its file.
  defp to_json(%Nx.Tensor{shape: shape, type: type} = tensor, folder) do
    bytes = Nx.to_binary(tensor)
    file = Base.encode16(:erlang.md5(bytes), case: :lower) <> ".bin"
    File.write!(Path.join(folder, file), bytes)
    %{shape: Tuple.to_list(shape), type: Nx.Type.to_string(type), distribution: [:file, file]}
  end

  defp tolerance(:same), do: :by_type
  defp tolerance({:within, tolerance}), do: tolerance
  # This check needs the real weights.
  defp tolerance({:near_f32, _measure, _limit}), do: :null
end
