defmodule Bench.Measurement do
  @moduledoc """
  Checks one program against its peers, then times the very calls that were checked, in turns,
  so that a drifting machine treats the sides alike. A time is a median in nanoseconds, with
  allocation and waiting for the result included.
  """

  alias Bench.{Agreement, Call, Input, Peer, Program}

  @rounds 5
  @budget_ns 50_000_000
  # A program is left with three rounds once it has taken this long.
  @patience_ns 2_000_000_000

  @enforce_keys [:program, :description]
  defstruct [:failure, :ours, :memory, peers: [], bytes: 0, flops: 0] ++ @enforce_keys

  @typedoc "A side's time, the bytes that its weights hold, and its distance from the f32 result."
  @type side :: %{time: number(), weight_bytes: integer() | nil, distance: float() | nil}

  @type t :: %__MODULE__{
          program: Program.t(),
          description: String.t(),
          failure: String.t() | nil,
          ours: side() | nil,
          peers: [{String.t(), side()}],
          memory: {ours :: non_neg_integer(), xla :: pos_integer()} | nil,
          bytes: non_neg_integer(),
          flops: number()
        }

  @doc "Measures a program. One that raises or disagrees gets a `:failure` and no time."
  @spec take(Program.t()) :: t()
  def take(%Program{inputs: inputs} = program) do
    description = Input.describe(if is_list(inputs), do: inputs, else: inputs.(1))
    blank = %__MODULE__{program: program, description: description}

    try do
      fill(blank, program)
    rescue
      error -> %{blank | failure: Exception.message(error)}
    end
  end

  @doc "Checks a program as `take/1` does, and times nothing."
  @spec check!(Program.t()) :: term()
  def check!(%Program{inputs: inputs} = program) when is_list(inputs) do
    tensors = Peer.generate(inputs)
    {ours, peers} = prepare(program, tensors)
    Agreement.distances!(program.check, tensors, ours.run.(), peers)
  end

  defp fill(measurement, %Program{inputs: inputs} = program) when is_function(inputs) do
    round = fn number ->
      {ours, peers} = prepare(program, Peer.generate(inputs.(number)))
      sample_all(ours, peers, 0)
    end

    # The first round pays for loading code on both sides.
    round.(@rounds + 1)
    put_sides(measurement, medians(round), [], [])
  end

  defp fill(measurement, program) do
    tensors = Peer.generate(program.inputs)
    held_before = held_bytes(program)
    {ours, peers} = prepare(program, tensors)

    # Whatever is prepared from the weights is in use by the second call, which is the one checked.
    ours.run.()
    outputs = ours.run.()
    distances = Agreement.distances!(program.check, tensors, outputs, peers)
    bytes = (tensors ++ Peer.leaves(outputs)) |> Enum.map(&Nx.byte_size/1) |> Enum.sum()
    times = medians(fn _number -> sample_all(ours, peers, @budget_ns) end)

    held = held_bytes(program) - held_before
    figures = Enum.map(peers, &Peer.figures/1)
    weight_bytes = [held | Enum.map(figures, & &1["weight_bytes"])]
    flops = if program.class == :dense, do: Peer.flops(hd(peers)), else: 0
    measurement = %{measurement | bytes: bytes, flops: flops, memory: memory(ours, hd(figures))}
    put_sides(measurement, times, weight_bytes, distances)
  end

  defp prepare(program, tensors) do
    ours = program.prepare.(tensors)

    peers =
      for {_label, peer} <- program.peers do
        case peer do
          :xla -> Peer.bind_graph(ours.fun, ours.args, ours.mode)
          {function, options} -> Peer.bind(function, tensors, options)
        end
      end

    {ours, peers}
  end

  defp held_bytes(%Program{work: nil}), do: 0
  defp held_bytes(_model), do: settled_bytes(nil)

  # Tensors are freed a little after the collection, or the exit, of the process that held them.
  defp settled_bytes(earlier) do
    :erlang.garbage_collect()
    Process.sleep(50)

    case ExCubecl.stats().memory.cpu.live_bytes do
      ^earlier -> earlier
      bytes -> settled_bytes(bytes)
    end
  end

  # Our planned peak, and XLA's.
  defp memory(%Call{options: options} = call, %{"peak_bytes" => theirs})
       when is_list(options) and theirs > 0,
       do: {ExCubecl.explain(call.fun, call.args, options).peak_bytes, theirs}

  defp memory(_call, _figures), do: nil

  defp medians(round) do
    deadline = now() + @patience_ns

    1..@rounds
    |> Stream.take_while(&(&1 <= 3 or now() < deadline))
    |> Enum.map(round)
    |> Enum.zip_with(&median(Enum.concat(&1)))
  end

  defp sample_all(ours, peers, budget_ns) do
    samples = sample(ours.run, now() + budget_ns, [])
    # Lets our spinning threads fall asleep before the peer starts.
    Process.sleep(2)
    [samples | Enum.map(peers, &Peer.sample(&1, budget_ns))]
  end

  defp sample(fun, deadline, samples) do
    start = now()
    fun.()
    stop = now()
    samples = [stop - start | samples]
    if stop < deadline, do: sample(fun, deadline, samples), else: samples
  end

  defp put_sides(measurement, times, weight_bytes, distances) do
    [ours | peers] =
      Enum.with_index(times, fn time, at ->
        %{time: time, weight_bytes: Enum.at(weight_bytes, at), distance: Enum.at(distances, at)}
      end)

    labels = for {label, _peer} <- measurement.program.peers, do: label
    %{measurement | ours: ours, peers: Enum.zip(labels, peers)}
  end

  defp median(samples), do: samples |> Enum.sort() |> Enum.at(div(length(samples), 2))

  defp now, do: :erlang.monotonic_time(:nanosecond)
end
