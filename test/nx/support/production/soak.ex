defmodule ExCubecl.Production.Soak do
  @moduledoc false
  # Long runs, each for a VM of its own. A wrong value crashes its worker, and with it the run.

  alias ExCubecl.{Backend, Error, Watch}
  alias ExCubecl.Production.Workloads

  @jobs [:serve, :train, :eager, :new_shape, :callback, :kill, :misuse]

  @doc "Does every job over and over on every device. Gives the rounds done, and memory each second."
  def mixed(devices, seconds) do
    deadline = System.monotonic_time(:second) + seconds

    workers =
      for device <- devices, job <- @jobs do
        Task.async(fn -> {{job, device}, repeat(job(job, device), deadline, 0)} end)
      end

    resident = for _ <- 1..seconds, Process.sleep(1000), do: Watch.resident()
    rounds = Map.new(Task.await_many(workers, :infinity))
    Enum.each(Process.list(), &:erlang.garbage_collect/1)
    drained? = Watch.eventually(fn -> Watch.live_bytes() + Watch.pooled_bytes() < 2_000_000 end)
    %{rounds: rounds, resident: resident, drained?: drained?}
  end

  @doc "How many microseconds late a 1 ms timer fires, with the node idle or hard at work."
  def timer_lateness(device, load) do
    workers =
      for job <- heavy_jobs(device), load == :busy, do: spawn(fn -> repeat(job, :never, 0) end)

    deadline = System.monotonic_time(:second) + 6

    lateness =
      Stream.repeatedly(fn -> microseconds(fn -> Process.sleep(1) end) - 1000 end)
      |> Enum.take_while(fn _late -> System.monotonic_time(:second) < deadline end)

    Enum.each(workers, &Process.exit(&1, :kill))
    percentiles(lateness)
  end

  @doc "How many microseconds pass between killing an endless loop and its memory being free."
  def cancellation(device) do
    endless = ExCubecl.jit(&Workloads.endless/1, device: device)
    zeros = Nx.broadcast(Nx.tensor(0.0, backend: {Backend, device: device}), {250_000})
    percentiles(for _ <- 1..50, do: time_to_free(fn -> endless.(zeros) end))
  end

  defp time_to_free(work) do
    threshold = Watch.live_bytes() + 500_000
    pid = spawn(work)
    true = Watch.eventually(fn -> Watch.live_bytes() > threshold end)
    Process.sleep(20 + :rand.uniform(10))
    Process.exit(pid, :kill)
    microseconds(fn -> true = Watch.eventually(fn -> Watch.live_bytes() < threshold end) end)
  end

  defp heavy_jobs(device) do
    backend = {Backend, device: device}
    bytes = <<0::size(64_000_000)-unit(8)>>
    matrix = Nx.iota({1024, 1024}, type: :f32, backend: backend)
    chain = fn x, n -> Enum.reduce(1..2000, x, fn _, sum -> Nx.add(sum, n) end) end

    [
      fn _n -> Nx.dot(matrix, matrix) end,
      fn _n -> bytes |> Nx.from_binary(:f32, backend: backend) |> Nx.add(1) |> Nx.to_binary() end,
      fn n -> ExCubecl.jit_apply(&chain.(&1, n), [1]) end
    ]
  end

  defp repeat(job, deadline, rounds) do
    job.(rounds)
    Process.sleep(2)

    if System.monotonic_time(:second) < deadline,
      do: repeat(job, deadline, rounds + 1),
      else: rounds
  end

  defp job(:serve, device) do
    name = Module.concat(__MODULE__, inspect(device))
    Workloads.serve(name, device)
    &Workloads.ask(name, &1)
  end

  # Training is deterministic, so every run must end where the first did.
  defp job(:train, device) do
    {step, weights} = Workloads.trainer(device, 64)

    train = fn ->
      1..10
      |> Enum.reduce({nil, weights}, fn _, {_loss, weights} -> step.(weights) end)
      |> elem(0)
      |> Nx.to_number()
    end

    expected = train.()
    fn _n -> ^expected = train.() end
  end

  defp job(:eager, device) do
    fn n ->
      len = Enum.at([3, 1000, 100_000, 1_000_000], rem(n, 4))

      ones =
        Nx.from_binary(:binary.copy(<<1::32-native>>, len), :s32,
          backend: {Backend, device: device}
        )

      true =
        ones |> Nx.multiply(rem(n, 100)) |> Nx.reverse() |> Nx.sum() |> Nx.to_number() ==
          len * rem(n, 100)
    end
  end

  defp job(:new_shape, device) do
    fn n ->
      len = rem(n, 9000) + 1
      total = ExCubecl.jit_apply(&Nx.sum(Nx.add(Nx.iota({len}), &1)), [2], device: device)
      true = Nx.to_number(total) == div(len * (len - 1), 2) + 2 * len
    end
  end

  defp job(:callback, device) do
    double = fn x, _opts ->
      if Nx.to_number(x) < 0, do: raise("negative"), else: Nx.multiply(x, 2)
    end

    call =
      ExCubecl.jit(&Nx.add(Nx.runtime_call(Nx.to_template(&1), &1, [], double), 1),
        device: device
      )

    fn n ->
      true = Nx.to_number(call.(n)) == 2 * n + 1
      %RuntimeError{} = failure(fn -> call.(-1) end)
    end
  end

  defp job(:kill, device) do
    endless = ExCubecl.jit(&Workloads.endless/1, device: device)

    fn n ->
      zeros = Nx.broadcast(Nx.tensor(0.0, backend: Backend), {Enum.at([16, 500_000], rem(n, 2))})
      {pid, monitor} = spawn_monitor(fn -> endless.(zeros) end)
      Process.sleep(:rand.uniform(30))
      Process.exit(pid, :kill)
      :killed = receive(do: ({:DOWN, ^monitor, _, _, reason} -> reason))
      Process.sleep(30)
    end
  end

  defp job(:misuse, device) do
    fn _n ->
      tensor = Nx.tensor([1.0], backend: {Backend, device: device})
      %Error{reason: :invalid} = failure(fn -> Nx.broadcast(tensor, {2 ** 40, 2 ** 40}) end)

      %Error{reason: :out_of_memory} =
        failure(fn -> Nx.broadcast(tensor, {2 ** 18, 2 ** 19 - 1}) end)

      %Error{reason: :invalid} = failure(fn -> ExCubecl.Recording.decode(:rand.bytes(100)) end)
      Nx.backend_deallocate(tensor)
      %Error{reason: :deallocated} = failure(fn -> Nx.exp(tensor) end)
      Process.sleep(50)
    end
  end

  defp failure(work) do
    work.()
  rescue
    error -> error
  end

  defp microseconds(work), do: elem(:timer.tc(work), 0)

  defp percentiles(samples) do
    sorted = Enum.sort(samples)
    at = &Enum.at(sorted, round(&1 * (length(sorted) - 1)))
    [median: at.(0.5), p99: at.(0.99), max: at.(1)]
  end
end
