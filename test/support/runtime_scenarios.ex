defmodule ExCubecl.RuntimeScenarios do
  @moduledoc false
  # What the tests without Nx have a VM of its own do. Each gives what it saw.

  alias ExCubecl.{Native, Programs, Recording, Storage, Watch}

  @doc "Live bytes with nothing, with two references to one tensor, with one, and with none."
  def count_bytes(device, size) do
    before = Watch.live_bytes()
    first = Storage.from_binary(<<0::size(size)-unit(8)>>, :f32, device)
    second = Storage.share(first)
    both = Watch.live_bytes()
    Storage.deallocate(first)
    one = Watch.live_bytes()
    Storage.deallocate(second)
    [before, both, one, Watch.live_bytes()]
  end

  @doc "How often each of a large program and a small one compiles in three calls, once the cache is full."
  def compile_when_full do
    Enum.each(1..4100, &Programs.compile(Programs.multiply_add(&1)))
    literal = {{:literal, <<0::size(4_000_000)-unit(8)>>}, [], [{:u8, false, [4_000_000]}]}

    for trace <- [{[], [literal], [0]}, Programs.multiply_add(5000)] do
      before = Native.stats().cache.misses
      for _call <- 1..3, do: Programs.compile(trace)
      Native.stats().cache.misses - before
    end
  end

  @doc "Kills more endless loops than there are dirty schedulers, and makes a call among them."
  def kill_endless_loops(device, len) do
    endless = Programs.compile(Programs.endless(len), device)
    count = :erlang.system_info(:dirty_cpu_schedulers) + 1

    loops =
      for _ <- 1..count, do: spawn(fn -> Recording.run(endless, [<<0::size(len * 32)>>]) end)

    running? = Watch.eventually(fn -> Watch.live_bytes() >= count * len * 4 end)
    answer = Task.await(Task.async(fn -> sum_of_ones(device, 1_000_000) end), :infinity)
    alive? = Enum.all?(loops, &Process.alive?/1)
    Enum.each(loops, &Process.exit(&1, :kill))
    freed? = Watch.eventually(fn -> Watch.live_bytes() < len end)
    %{running?: running? and alive?, answer: answer, freed?: freed?}
  end

  @doc "How making tensors of these sizes ends, with each one kept, and then the last size alone."
  def allocate(sizes) do
    make = &Storage.from_binary(<<0::size(&1)-unit(8)>>, :u8, :cpu)
    keep = &Process.put(:kept, [make.(&1) | Process.get(:kept, [])])
    outcomes = for size <- sizes, do: reason(fn -> keep.(size) end)
    Enum.each(Process.get(:kept), &Storage.deallocate/1)
    outcomes ++ [reason(fn -> make.(List.last(sizes)) end)]
  end

  @doc "Makes a call that needs a dirty scheduler, while as many kernels of minutes each are running."
  def overtake_long_kernels do
    long = Programs.compile(Programs.long_kernel(2 ** 36))
    count = :erlang.system_info(:dirty_cpu_schedulers)
    callers = for _ <- 1..count, do: spawn(fn -> Recording.run(long, [Programs.floats([1])]) end)

    waiting? =
      Watch.eventually(fn ->
        Enum.all?(callers, &(Process.info(&1, :status) == {:status, :waiting}))
      end)

    %{
      waiting?: waiting?,
      answer: sum_of_ones(:cpu, 300_000),
      alive?: Enum.all?(callers, &Process.alive?/1)
    }
  end

  @doc "Loads the NIF's module over itself, and then afresh, while its threads are at work."
  def reload_native do
    old = Storage.from_binary(Programs.floats([1]), :f32, :cpu)
    sum_of_ones(:cpu, 1_000_000)
    :logger.set_primary_config(:level, :none)
    :code.load_file(Native)
    kept = Storage.to_binary(old)

    sums =
      for _ <- 1..3 do
        :code.delete(Native)
        :code.purge(Native)
        :erlang.garbage_collect()
        sum_of_ones(:cpu, 1_000_000)
      end

    %{kept: kept, sums: sums, stale: reason(fn -> Storage.to_binary(old) end)}
  end

  @doc "Calls every NIF with mixtures of good and bad terms, and counts how the calls ended."
  def fuzz(rounds) do
    :rand.seed(:exsss, 1)
    # An address cannot be checked, a path would be written to, and a setting would stay.
    unchecked =
      ~w(storage_from_pointer file_export file_load set_threads set_memory_limit loaded?)a

    functions =
      for {name, arity} <- Native.__info__(:functions), name not in unchecked, do: {name, arity}

    for _ <- 1..rounds, terms = terms(), {name, arity} <- functions, _ <- 1..20, reduce: %{} do
      counts ->
        arguments = for _ <- 1..arity//1, do: Enum.random(terms)
        Map.update(counts, reason(fn -> apply(Native, name, arguments) end), 1, &(&1 + 1))
    end
  end

  @doc "Compiles and runs traces with one part replaced, and counts how that ended."
  def fuzz_traces(rounds) do
    :rand.seed(:exsss, 2)
    traces = [Programs.multiply_add(2), Programs.callback(2), Programs.identity(2)]

    Enum.frequencies_by(1..rounds, fn _ ->
      reason(fn -> try_trace(mutate(Enum.random(traces))) end)
    end)
  end

  defp try_trace(trace) do
    program = Programs.compile(trace)
    Recording.run(program, for(_ <- ExCubecl.Program.signature(program).inputs, do: <<0::64>>))
  end

  defp mutate(tuple) when is_tuple(tuple), do: List.to_tuple(mutate(Tuple.to_list(tuple)))

  defp mutate([_ | _] = list),
    do: List.update_at(list, :rand.uniform(length(list)) - 1, &maybe_mutate/1)

  defp mutate(_leaf),
    do: Enum.random([0, 1, 2, 3, -1, 2 ** 62, :s64, :add, true, [], [0], [1, 1], "", 1.5])

  defp maybe_mutate(term), do: mutate(if(:rand.uniform(8) == 1, do: nil, else: term))

  defp terms do
    storage = Storage.from_binary(Programs.floats([1, 2]), :f32, :cpu)
    program = Programs.compile(Programs.callback(2)).ref
    {:callback, run, _id, _inputs, _bytes} = Native.run_start(program, [storage], false)

    [storage, program, run, make_ref(), self(), &is_nil/1, %{}, %{a: 1}, {}, {:donate, 1}] ++
      [
        {:gpu, 2 ** 40},
        {:gpu, -1},
        :cpu,
        :f32,
        true,
        nil,
        0,
        -1,
        2 ** 64,
        1.5,
        <<1::3>>,
        "abc",
        <<0::64>>
      ] ++
      [
        [],
        [storage],
        [{:donate, storage}],
        [storage | 1],
        [<<0::64>>],
        [[[1]]],
        Programs.identity(2)
      ]
  end

  defp reason(work) do
    work.()
    :ok
  rescue
    error in ExCubecl.Error -> with :internal <- error.reason, do: error.message
  end

  defp sum_of_ones(device, len) do
    ones = :binary.copy(Programs.floats([1]), len)
    program = Programs.compile(Programs.multiply_add(len), device)
    [_vector, <<sum::float-32-native>>] = Recording.run(program, [ones, ones])
    sum
  end
end
