defmodule Bench.Exported do
  @moduledoc """
  Exports MiniLM and ResNet-50 and runs them from C, beside jit and ONNX Runtime: `make bench-export`.
  Then does the same, beside jit, with the benchmark's other programs.

  The script hides every GPU driver from this VM, so the GPU plan is written with no adapter.
  """

  import Bench.Input

  alias Bench.{Call, Input, Peer, Pretrained, Program, Report}

  @rounds 7
  @round_seconds 0.5
  @gpu_tolerance 1.0e-4

  @doc """
  `folder` has `run_exported.c`, built as `run_on_cpu` and `run_on_gpu`. Exits with an error if C's
  values are not jit's.
  """
  @spec main([String.t()]) :: :ok
  def main([folder]) do
    Nx.global_default_backend(ExCubecl.Backend)
    {:ok, _pid} = Peer.start_link()

    sentence =
      Peer.generate([integers({1, 128}, 1000..30_000, :u32), integers({1, 128}, 1..1, :u32)])

    image = Peer.generate([normal({1, 224, 224, 3})])
    minilm = export_model(:minilm, &Pretrained.hidden_states/1, sentence, folder)
    resnet = export_model(:resnet50, &Pretrained.logits/1, image, folder)

    IO.puts("| Model | File | jit | From C | Load and first run | Largest later allocation |")
    IO.puts("|---|---|---|---|---|---|")
    Enum.each([minilm, resnet], &compare_with_jit/1)
    compare_start(minilm, Peer.bind("ort.minilm_from_cold", sentence))
    check_gpu(minilm)
    compare_classes(folder)
  end

  defp export_model(name, function_of, inputs, folder) do
    model = Pretrained.load(name)
    export(name, function_of.(model), [model.params], inputs, folder)
  end

  defp export(name, fun, weights, inputs, folder) do
    path = Path.join(folder, "#{name}.excubecl")
    templates = Enum.map(inputs, &Nx.to_template/1)
    :ok = ExCubecl.export(fun, weights ++ templates, path, devices: [:cpu, :gpu])

    files =
      for {input, index} <- Enum.with_index(inputs),
          do: tap("#{path}.#{index}", &File.write!(&1, Nx.to_binary(input)))

    %{name: name, path: path, files: files, call: Call.compiled(fun, weights ++ inputs).run}
  end

  defp compare_classes(folder) do
    IO.puts(
      "\n| Class | Programs | Times as fast from C as under jit | Worst |\n|---|---|---|---|"
    )

    for class <- [:fused, :movement, :loops, :random, :dense] do
      named = for %Program{class: ^class} = p <- Bench.programs(), do: gain_from_c(p, folder)
      {worst, name} = Enum.min(named)
      mean = named |> Enum.map(&elem(&1, 0)) |> Report.capped_mean() |> Float.round(2)
      IO.puts("| #{class} | #{length(named)} | #{mean} | #{Float.round(worst, 2)} #{name} |")
    end
  end

  defp gain_from_c(%Program{name: name, fun: fun, inputs: inputs}, folder) do
    program = export(:program, fun, [], Peer.generate(inputs), folder)
    gains = for _ <- 1..3, do: time(program.call, 0.05) / from_c(program, "cpu", 0.05).later
    label = "#{name}, #{Input.describe(inputs)}"

    unless output(program) == first_bytes(program),
      do: Mix.raise("C differs from jit in #{label}")

    {median(gains), label}
  end

  defp first_bytes(program), do: program.call.() |> Peer.leaves() |> hd() |> Nx.to_binary()

  defp compare_with_jit(model) do
    model.call.()

    rounds =
      for _round <- 1..@rounds,
          do:
            Map.put(from_c(model, "cpu", @round_seconds), :jit, time(model.call, @round_seconds))

    [jit, later, first] =
      for key <- [:jit, :later, :first], do: milliseconds(Enum.map(rounds, & &1[key]))

    allocation = rounds |> Enum.map(& &1.allocation) |> Enum.max()
    size = div(File.stat!(model.path).size, 1_000_000)

    IO.puts(
      "| #{model.name} | #{size} MB | #{jit} ms | #{later} ms | #{first} ms | #{allocation} bytes |"
    )

    unless output(model) == first_bytes(model), do: Mix.raise("C's bytes are not jit's")
  end

  defp compare_start(model, peer) do
    rounds = for _round <- 1..@rounds, do: [from_c(model, "cpu", 0).first | Peer.sample(peer, 0)]
    [ours, theirs] = Enum.zip_with(rounds, &milliseconds/1)
    ratio = Float.round(theirs / ours, 1)

    IO.puts(
      "\nMiniLM's load and first run: #{ours} ms. ONNX Runtime's: #{theirs} ms, #{ratio} times as long."
    )
  end

  defp check_gpu(model) do
    adapters = Enum.count(ExCubecl.devices(), & &1.gpu)
    from_c(model, "gpu", 0)

    difference =
      model |> output() |> Nx.from_binary(:f32) |> Nx.subtract(Nx.flatten(model.call.()))

    error = difference |> Nx.abs() |> Nx.reduce_max() |> Nx.to_number()

    IO.puts(
      "MiniLM, exported with #{adapters} adapters and run from C on a GPU, is within #{error} of jit."
    )

    unless is_float(error) and error <= @gpu_tolerance, do: Mix.raise("That is too far")
    :ok
  end

  defp from_c(model, device, seconds) do
    arguments = [model.path, device, "#{seconds}" | model.files]
    runner = Path.join(Path.dirname(model.path), "run_on_#{device}")
    {line, 0} = System.cmd(runner, arguments, env: [{"VK_ICD_FILENAMES", nil}])
    numbers = line |> String.split() |> Enum.map(&String.to_integer/1)
    Map.new(Enum.zip([:first, :later, :allocation], numbers))
  end

  defp output(model), do: File.read!(model.path <> ".out")

  defp time(call, seconds) do
    deadline = System.monotonic_time(:millisecond) + 1000 * seconds

    Stream.repeatedly(fn -> elem(:timer.tc(call, :nanosecond), 0) end)
    |> Enum.reduce_while([], fn time, times ->
      {if(System.monotonic_time(:millisecond) < deadline, do: :cont, else: :halt), [time | times]}
    end)
    |> median()
  end

  defp milliseconds(nanoseconds), do: Float.round(median(nanoseconds) / 1.0e6, 1)
  defp median(samples), do: samples |> Enum.sort() |> Enum.at(div(length(samples), 2))
end
