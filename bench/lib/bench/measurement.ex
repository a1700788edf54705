defmodule Bench.Measurement do
  @moduledoc """
  Checks one program against its peers, then times the sides in turns, so that a drifting
  machine treats them alike. A time is a median in nanoseconds, with allocation and waiting
  for the result included.
  """

  alias Bench.{Agreement, Input, Peer, Program}

  @rounds 5
  @budget_ns 50_000_000
  # A program is left with three rounds once it has taken this long.
  @patience_ns 2_000_000_000

  @enforce_keys [:program, :description]
  defstruct [:failure, :time, :memory, peer_times: [], bytes: 0, flops: 0] ++ @enforce_keys

  @type t :: %__MODULE__{
          program: Program.t(),
          description: String.t(),
          failure: String.t() | nil,
          time: number() | nil,
          memory: float() | nil,
          peer_times: [{String.t(), number()}],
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

  defp fill(measurement, %Program{inputs: inputs} = program) when is_function(inputs) do
    round = fn number ->
      {_tensors, ours, calls} = prepare(program, inputs.(number))
      sample_all(ours, calls, 0)
    end

    # The first round pays for loading code and weights on both sides.
    round.(@rounds + 1)
    put_times(measurement, rounds(round))
  end

  defp fill(measurement, program) do
    {tensors, ours, calls} = prepare(program, program.inputs)
    outputs = ours.()
    Enum.each(calls, &Agreement.check!(&1, outputs))
    bytes = (tensors ++ Peer.leaves(outputs)) |> Enum.map(&Nx.byte_size/1) |> Enum.sum()
    measurement = %{measurement | bytes: bytes, flops: flops(program, hd(calls))}
    measurement = %{measurement | memory: memory(program, tensors, hd(calls))}

    # Work that depends only on the weights is cached from its second use.
    sample_all(ours, calls, 0)
    put_times(measurement, rounds(fn _number -> sample_all(ours, calls, @budget_ns) end))
  end

  defp prepare(program, inputs) do
    tensors = Peer.generate(inputs)
    calls = for {_label, function} <- program.peers, do: Peer.bind(function, tensors)
    {tensors, program.prepare.(tensors), calls}
  end

  defp flops(%Program{class: :dense}, call), do: Peer.flops(call)
  defp flops(%Program{flops: flops}, _call), do: flops || 0

  # Our planned peak as a share of XLA's.
  defp memory(%Program{fun: nil}, _tensors, _call), do: nil

  defp memory(%Program{fun: fun}, tensors, call) do
    theirs = Peer.peak_bytes(call)
    if theirs > 0, do: ExCubecl.explain(fun, tensors).peak_bytes / theirs
  end

  defp rounds(round) do
    deadline = now() + @patience_ns

    1..@rounds
    |> Stream.take_while(&(&1 <= 3 or now() < deadline))
    |> Enum.map(round)
  end

  defp sample_all(ours, calls, budget_ns) do
    samples = sample(ours, now() + budget_ns, [])
    # Lets our spinning threads fall asleep before the peer starts.
    Process.sleep(2)
    [samples | Enum.map(calls, &Peer.sample(&1, budget_ns))]
  end

  defp sample(fun, deadline, samples) do
    start = now()
    fun.()
    stop = now()
    samples = [stop - start | samples]
    if stop < deadline, do: sample(fun, deadline, samples), else: samples
  end

  defp put_times(measurement, rounds) do
    [time | peer_times] = Enum.zip_with(rounds, &median(Enum.concat(&1)))
    labels = for {label, _function} <- measurement.program.peers, do: label
    %{measurement | time: time, peer_times: Enum.zip(labels, peer_times)}
  end

  defp median(samples), do: samples |> Enum.sort() |> Enum.at(div(length(samples), 2))

  defp now, do: :erlang.monotonic_time(:nanosecond)
end
