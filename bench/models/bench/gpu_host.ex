defmodule Bench.GpuHost do
  @moduledoc """
  What MiniLM and a token of SmolLM2 ask of a GPU and of the host that feeds it: `make bench-gpu-host`.

  A token's figures are taken between two tokens of one call, so that they leave out the prompt. Its
  loop tests for the end of the text, and hands each token to a hook, as a streaming serving does.

  Host time is the CPU time of the VM's schedulers and of ExCubecl's workers. So it leaves out waiting,
  and the threads of a software adapter. Only Linux gives it.
  """

  alias Bench.{Peer, Pretrained}
  alias Bumblebee.Text.Generation

  @backend {ExCubecl.Backend, device: :gpu}
  @sentence {1, 16}
  @calls 20
  @prompt {1, 2}
  @skipped_tokens 3
  @tokens 6

  @counts [:dispatches, :submissions, :waits, :bind_groups]

  @spec main() :: :ok
  def main do
    Nx.global_default_backend(ExCubecl.Backend)
    {:ok, _pid} = Peer.start_link()
    IO.puts("On #{ExCubecl.Device.info({:gpu, 0}).name}\n")

    IO.puts(
      "| | On the device | Dispatches | Submissions | Waits | New bind groups | " <>
        "Host time for each dispatch | Shaders that the first call compiles |"
    )

    IO.puts("|---|---|---|---|---|---|---|---|")
    print("MiniLM, f32, #{elem(@sentence, 1)} tokens", minilm())
    print("A token of SmolLM2-135M, bf16", smollm2())
  end

  defp minilm do
    model = Pretrained.load(:minilm)
    inputs = tokenized(:minilm, @sentence)

    with_weights(model.params, fn params ->
      {call, shaders} = warmed(Pretrained.hidden_states(model), [params | inputs], [])
      before = reading()
      for _call <- 1..@calls, do: call.()
      before |> each_since(@calls) |> Map.put(:shaders, shaders)
    end)
  end

  defp smollm2 do
    %{model: model, spec: spec, params: params} = Pretrained.load(:smollm2, type: :bf16)
    [ids, mask] = tokenized(:smollm2, @prompt)
    seed = Nx.tensor([0], type: :s64, backend: Nx.BinaryBackend)
    inputs = %{"input_ids" => ids, "attention_mask" => mask, "seed" => seed}
    config = Pretrained.generation_config(:smollm2, max_new_tokens: @skipped_tokens + @tokens)
    generate = Generation.build_generate(model, spec, config)

    with_weights(params, fn params ->
      {call, shaders} = warmed(generate, [params, inputs], hooks: %{token: &note_token/1})
      call.()
      Map.put(Process.get(:figures), :shaders, shaders)
    end)
  end

  # In binaries, as a serving's tokenizer gives them.
  defp tokenized(name, shape) do
    for input <- Peer.generate(Pretrained.prose(name, shape)),
        do: Nx.backend_transfer(input, Nx.BinaryBackend)
  end

  # Reads what Bumblebee's stream reads.
  defp note_token(%{token_id: token, finished?: finished?, length: length}) do
    Enum.each([token, finished?], &Nx.to_binary/1)

    case Nx.to_flat_list(length) do
      [@skipped_tokens] ->
        Process.put(:reading, reading())

      [length] when length == @skipped_tokens + @tokens ->
        Process.put(:figures, each_since(Process.get(:reading), @tokens))

      _other ->
        :ok
    end
  end

  defp with_weights(params, figures_of) do
    :erlang.garbage_collect()
    before = live_bytes()
    params = Nx.backend_copy(params, @backend)
    bytes = live_bytes() - before
    figures = figures_of.(params)
    Nx.backend_deallocate(params)
    Map.put(figures, :bytes, bytes)
  end

  # A call that reads its results back, and how many shaders its first use compiled.
  defp warmed(fun, args, opts) do
    opts = [compiler: ExCubecl, device: :gpu] ++ opts
    compiled = Nx.Defn.compile(fun, Enum.map(args, &Nx.to_template/1), opts)
    call = fn -> compiled |> apply(args) |> Nx.backend_transfer(Nx.BinaryBackend) end
    before = ExCubecl.stats().shaders_compiled
    call.()
    {call, ExCubecl.stats().shaders_compiled - before}
  end

  defp reading, do: {ExCubecl.stats().gpu, thread_times()}

  # The figures since a reading, for each of `count`. A further reading tells what one costs.
  defp each_since({counts_before, times_before}, count) do
    {{counts, times}, {_counts, times_after}} = {reading(), reading()}

    counts
    |> Map.merge(counts_before, fn _name, now, before -> now - before end)
    |> Map.put(:nanoseconds, spent(times_before, times) - spent(times, times_after))
    |> Map.new(fn {name, total} -> {name, total / count} end)
  end

  defp spent(before, now),
    do: Enum.sum(for {thread, time} <- now, do: time - Map.get(before, thread, 0))

  defp live_bytes, do: get_in(ExCubecl.stats().memory, [{:gpu, 0}, :live_bytes]) || 0

  defp thread_times do
    for thread <- Path.wildcard("/proc/self/task/*"),
        {:ok, name} <- [File.read("#{thread}/comm")],
        name =~ ~r/^erts_|^excubecl-(feed|long)/,
        {:ok, times} <- [File.read("#{thread}/schedstat")],
        into: %{},
        do: {thread, elem(Integer.parse(times), 0)}
  end

  defp print(label, figures) do
    counts = for name <- @counts, do: Float.round(figures[name], 1)
    time = Float.round(figures.nanoseconds / figures.dispatches / 1000, 1)
    time = if time > 0, do: "#{time} µs", else: "unknown"
    cells = [label, "#{round(figures.bytes / 1.0e6)} MB"] ++ counts ++ [time, figures.shaders]
    IO.puts("| #{Enum.join(cells, " | ")} |")
  end
end
