defmodule ExCubecl.Production.Memory do
  @moduledoc false
  # Ways to use up memory, each for a VM of its own. Figures are in megabytes.

  alias ExCubecl.{Backend, Cache, Watch}
  alias ExCubecl.Production.Workloads

  @len 4_000_000

  @doc "Makes and drops 16 MB tensors. Each lives through `lifetime` more, so some grow old."
  def churn(device, mode, count, lifetime) do
    heap = large_heap()
    make = maker(device, mode)

    _recent =
      Enum.reduce(1..count, [], fn _, recent -> Enum.take([make.() | recent], lifetime) end)

    %{peak: Watch.peak_resident(), heap: length(heap)}
  end

  @doc "As `churn/4` in a server, which then waits until the pool has emptied."
  def churn_and_idle(device, count) do
    {:ok, server} = Agent.start_link(fn -> {large_heap(), maker(device, :eager)} end)
    for _ <- 1..count, do: Agent.get(server, fn {_heap, make} -> Nx.size(make.()) end, :infinity)
    drained? = Watch.eventually(fn -> Watch.pooled_bytes() < 1_000_000 end)
    %{peak: Watch.peak_resident(), drained?: drained?, live: div(Watch.live_bytes(), 1_000_000)}
  end

  @doc "Compiles a function for each of many closures and of many shapes."
  def many_programs(device, count) do
    one = Nx.tensor(1, backend: {Backend, device: device})

    for n <- 1..count do
      sum = ExCubecl.jit_apply(&Nx.add(&1, n), [one], device: device)
      total = Nx.sum(Nx.broadcast(one, {rem(n, 400) + 1, div(n, 400) + 1}))

      true =
        Nx.to_number(sum) == n + 1 and
          Nx.to_number(total) == (rem(n, 400) + 1) * (div(n, 400) + 1)

      :ok
    end

    caches()
  end

  @doc "Compiles closures that each capture a tensor of 16 MB."
  def large_closures(device, count) do
    Enum.each(1..count, fn n ->
      captured =
        Nx.from_binary(:binary.copy(<<n::32-native>>, @len), :s32, backend: Nx.BinaryBackend)

      result = ExCubecl.jit_apply(&Nx.reduce_max(Nx.add(captured, &1)), [1], device: device)
      true = Nx.to_number(result) == n + 1
    end)

    caches()
  end

  @doc "Appends rows of 16 kB. Gives the most bytes that were live, and how many were pooled near the end."
  @spec append(pos_integer()) :: map()
  def append(count) do
    row = Nx.iota({1, 4096}, type: :f32, backend: Backend)

    {samples, _rows} =
      Enum.map_reduce(1..count, row, fn _step, rows ->
        {ExCubecl.stats().memory.cpu, Nx.concatenate([rows, row])}
      end)

    pooled = samples |> Enum.take(-div(count, 4)) |> Enum.map(& &1.pooled_bytes) |> Enum.sort()
    %{live: Enum.max(Enum.map(samples, & &1.live_bytes)), pooled: Enum.at(pooled, div(count, 8))}
  end

  @doc "Live bytes with a model's weights, after each of several calls, and without them."
  def held_weights(type) do
    ones = &Nx.broadcast(Nx.tensor(1, type: type, backend: Backend), &1)
    weights = {ones.({64, 64, 3, 3}), ones.({1024, 512}), ones.({768, 512})}

    model =
      ExCubecl.jit(fn {filters, matrix, table}, images ->
        features = images |> Nx.conv(filters) |> Nx.reshape({:auto, 1024})
        features |> Nx.dot(matrix) |> Nx.dot([1], table, [1]) |> Nx.sum()
      end)

    images = for size <- [10, 34], do: Nx.broadcast(Nx.tensor(1.0), {2, 64, size, size})
    loaded = settled_bytes()

    after_calls =
      for _ <- 1..3, batch <- images do
        Nx.backend_deallocate(model.(weights, batch))
        settled_bytes()
      end

    Nx.backend_deallocate({weights, List.to_tuple(images)})
    %{loaded: loaded, after_calls: after_calls, freed: settled_bytes()}
  end

  @doc "A GPU's cached bytes after each time that it reads a host tensor, and without the tensor."
  def cached_weights(device) do
    weights = Nx.broadcast(Nx.tensor(1.0, backend: {Backend, device: :cpu}), {512, 512})

    cached = fn ->
      ExCubecl.stats().memory |> Map.values() |> Enum.map(& &1.cached_bytes) |> Enum.sum()
    end

    call = fn ->
      Nx.to_number(ExCubecl.jit_apply(&Nx.sum/1, [weights], device: device))
      cached.()
    end

    calls = for _ <- 1..3, do: call.()
    Nx.backend_deallocate(weights)
    %{calls: calls, freed: cached.()}
  end

  defp settled_bytes do
    :erlang.garbage_collect()
    # The scheduler runs the destructors between processes.
    Process.sleep(10)
    Watch.live_bytes()
  end

  @doc "The most live bytes in each half of a training run, and how the loss moved."
  def train(device, steps) do
    heap = large_heap()
    {step, weights} = Workloads.trainer(device, 256)

    {samples, _weights} =
      Enum.map_reduce(1..steps, weights, fn _, weights ->
        {loss, weights} = step.(weights)
        {{Nx.to_number(loss), div(Watch.live_bytes(), 1_000_000)}, weights}
      end)

    {losses, live} = Enum.unzip(samples)
    halves = live |> Enum.chunk_every(div(steps, 2)) |> Enum.map(&Enum.max/1)
    %{halves: halves, first_loss: hd(losses), last_loss: List.last(losses), heap: length(heap)}
  end

  defp caches do
    entries = for cache <- [Cache.Functions, Cache.Ops], do: Cache.info(cache).entries
    %{peak: Watch.peak_resident(), entries: [ExCubecl.stats().cache.entries | entries]}
  end

  # With this much room, the process would seldom collect by itself.
  defp large_heap do
    Process.flag(:min_heap_size, 2_000_000)
    Enum.to_list(1..1_000_000)
  end

  defp maker(device, mode) do
    tensor = Nx.iota({@len}, type: :f32, backend: {Backend, device: device})
    add = if mode == :jit, do: ExCubecl.jit(&Nx.add/2, device: device), else: &Nx.add/2
    fn -> add.(tensor, 1.0) end
  end
end
