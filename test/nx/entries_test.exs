defmodule ExCubecl.EntriesTest do
  use ExUnit.Case, async: true

  import Nx.Defn

  alias ExCubecl.{Peer, State}
  alias ExCubecl.Test.FailedRun

  @moduletag :tmp_dir

  @kept "native/runtime/tests/exported_files/version2"
  @steps [prefill: [1, 4, 7, 2], decode: [5], decode: [9]]

  # The kept version 2 file was exported from this, by `export_model/2`.
  defn step(%{table: table, kernel: kernel}, %{ids: ids, gain: gain, cache: cache}) do
    new = Nx.dot(Nx.as_type(Nx.take(table, ids), :f32), kernel) * gain
    rows = Nx.put_slice(cache.rows, [cache.offset, 0], new)
    %{sums: Nx.sum(rows, axes: [0]), cache: %{rows: rows, offset: cache.offset + Nx.size(ids)}}
  end

  defn count(%{trips: trips, total: total}) do
    {total, _trips} = while({total, trips}, trips != 0, do: {total + 1, trips - (trips > 0)})
    %{total: total}
  end

  # Each block of the kernel reaches -127 and 127, so 8 bits hold it exactly.
  defp weights do
    table = for i <- 0..9, do: for(j <- 0..63, do: rem(i * j + i + j, 7) - 3)
    level = fn j, k -> Enum.at([127, -127], rem(j, 32), rem(7 * j + 3 * k, 255) - 127) end

    %{
      table: Nx.bf16(table),
      kernel: Nx.f32(for j <- 0..63, do: for(k <- 0..63, do: level.(j, k)))
    }
  end

  defp zeros, do: %{rows: Nx.broadcast(0.0, {8, 64}), offset: Nx.s32(0)}
  defp inputs(ids), do: %{"ids" => Nx.s32(ids), "gain" => 0.5}

  defp export_model(path, opts) do
    weights = Map.update!(weights(), :kernel, &ExCubecl.quantize(&1, bits: 8))
    args = &[weights, Nx.to_template(%{ids: Nx.iota({&1}), gain: 0.5, cache: zeros()})]
    entries = [prefill: {&step/2, args.(4)}, decode: {&step/2, args.(1)}]
    ExCubecl.export(entries, path, [state: "cache"] ++ opts)
  end

  defp sums(program, state, {entry, ids}) do
    {:ok, outputs} = ExCubecl.run(program, inputs(ids), entry: entry, state: state)
    assert Map.keys(outputs) == ["sums"]
    Nx.to_binary(outputs["sums"])
  end

  defp names(fun, args, path) do
    :ok = ExCubecl.export(fun, args, path)
    {:ok, program} = ExCubecl.load(path)
    {:ok, %{"main" => %{inputs: inputs, outputs: outputs}}} = ExCubecl.describe(program)
    {Enum.map(inputs, & &1.name), Enum.map(outputs, & &1.name)}
  end

  defp await_refusal(state, start) do
    {outcome, message} = State.copy(state)

    unless outcome == :error and String.starts_with?(message, start) do
      Process.sleep(1)
      await_refusal(state, start)
    end
  end

  setup_all do
    {expected, _cache} =
      Enum.map_reduce(@steps, zeros(), fn {_entry, ids}, cache ->
        args = [weights(), %{ids: Nx.s32(ids), gain: 0.5, cache: cache}]
        outputs = Nx.Defn.jit_apply(&step/2, args, compiler: Nx.Defn.Evaluator)
        {Nx.to_binary(outputs.sums), outputs.cache}
      end)

    %{expected: expected}
  end

  setup %{tmp_dir: folder} do
    {:ok, program} = ExCubecl.load(@kept <> ".excubecl")
    {:ok, state} = ExCubecl.state(program)
    %{path: Path.join(folder, "model.excubecl"), program: program, state: state}
  end

  test "the kept file and its outputs are what Nx computes", context do
    assert Enum.map(@steps, &sums(context.program, context.state, &1)) == context.expected
    assert File.read!(@kept <> ".outputs") == Enum.join(context.expected)
  end

  for device <- ExCubecl.TestDevices.all() do
    test "entries share a state on #{inspect(device)}", %{path: path, expected: expected} do
      assert export_model(path, devices: [unquote(if device == :cpu, do: :cpu, else: :gpu)]) ==
               :ok

      {:ok, program} = ExCubecl.load(path, device: unquote(device))
      {:ok, state} = ExCubecl.state(program)
      assert Enum.map(@steps, &sums(program, state, &1)) == expected
    end
  end

  test "copies of a state, and tensors read from it, do not change", context do
    %{program: program, state: state, expected: [_first, second, _third]} = context
    sums(program, state, hd(@steps))
    {{:ok, copy}, {:ok, rows}} = {State.copy(state), State.read(state, "cache.rows")}
    Enum.each(tl(@steps), &sums(program, state, &1))
    assert sums(program, copy, {:decode, [5]}) == second
    assert rows[4] |> Nx.any() |> Nx.to_number() == 0
  end

  test "the cache can also go by hand, by name or as its container", context do
    %{program: program, state: state, expected: [_first, second, third]} = context
    inputs = Map.put(inputs([1, 4, 7, 2]), :cache, zeros())
    assert {:ok, outputs} = ExCubecl.run(program, inputs, entry: "prefill")
    inputs = outputs |> Map.delete("sums") |> Map.merge(inputs([5]))

    for opts <- [[], [state: state]] do
      assert {:ok, %{"sums" => sums}} = ExCubecl.run(program, inputs, [entry: "decode"] ++ opts)
      assert Nx.to_binary(sums) == second
    end

    {:ok, decode} = ExCubecl.Export.entry(program, :decode)
    assert {:ok, [sums]} = ExCubecl.run(decode, [0.5, Nx.s32([9])], state: state)
    assert Nx.to_binary(sums) == third
  end

  test "it describes each entry", %{program: program} do
    assert {:ok, %{"prefill" => prefill, "decode" => decode}} = ExCubecl.describe(program)
    assert List.last(prefill.inputs) == %{name: "ids", type: {:s, 32}, shape: {4}, state: false}

    assert Enum.map(decode.outputs, &{&1.name, &1.state}) ==
             [{"cache.offset", true}, {"cache.rows", true}, {"sums", false}]
  end

  test "a wrong input is named, and leaves the state as it was", context do
    %{program: program, state: state} = context
    freed = tap(Nx.tensor([5], backend: ExCubecl.Backend), &Nx.backend_deallocate/1)
    good = inputs([5])

    for {inputs, opts, expected} <- [
          {Map.delete(good, "gain"), [], "the input gain is missing: expected f32[]"},
          {Map.put(good, "gian", 1), [], ~s(no input "gian": expected one of gain, ids, cache.)},
          {inputs([5, 6]), [], "expected input ids to be s32[1], got s32[2]"},
          {%{good | "ids" => [5]}, [], "expected input ids to be s32[1], got: [5]"},
          {%{good | "ids" => freed}, [], "deallocated"},
          {Map.put(good, :gain, 1.0), [], "the input gain is given twice"},
          {good, [state: nil], "the input cache.offset is missing"},
          {good, [state: :cache], "expected a state"},
          {good, [entry: nil], "choose one of prefill, decode with :entry"},
          {good, [entry: "encode"], ~s(there is no entry "encode")},
          {good, [entri: "decode"], "unknown keys [:entri]"}
        ] do
      opts = Keyword.merge([entry: "decode", state: state], opts)
      assert {:error, message} = ExCubecl.run(program, inputs, opts)
      assert message =~ expected
    end

    assert Enum.map(@steps, &sums(program, state, &1)) == context.expected
  end

  test "a state is in use during a run, and lost if that is killed", %{path: path} do
    scalar = Nx.template({}, :s32)
    :ok = ExCubecl.export(&count/1, [%{trips: scalar, total: scalar}], path, state: "total")
    {:ok, program} = ExCubecl.load(path)
    {:ok, state} = ExCubecl.state(program)
    {:ok, %{}} = ExCubecl.run(program, %{trips: 2}, state: state)
    {:ok, copy} = State.copy(state)

    endless = spawn(fn -> ExCubecl.run(program, %{trips: -1}, state: state) end)
    await_refusal(state, "the state is in use by another run")
    Process.exit(endless, :kill)
    await_refusal(state, "the state was lost")

    assert {:error, "the state was lost" <> _} = ExCubecl.run(program, %{trips: 1}, state: state)
    assert {:ok, %{}} = ExCubecl.run(program, %{trips: 1}, state: copy)
    assert {:ok, total} = State.read(copy, "total")
    assert Nx.to_number(total) == 3
  end

  test "a run that fails midway says that its state is lost", %{path: path} do
    assert [{:error, message}, {:error, "the state was lost" <> _advice}] =
             Peer.run(FailedRun, :twice, [path], config: [memory_limit: 100_000_000])

    assert message =~ "memory"
  end

  test "a state refuses a file with other weights", %{path: path} do
    [one, other] =
      for weight <- [1, 2] do
        args = [weight, %{x: Nx.template({}, :s32)}]
        :ok = ExCubecl.export(&%{x: Nx.add(&1, &2.x)}, args, path, state: "x")
        {:ok, program} = ExCubecl.load(path)
        program
      end

    {:ok, state} = ExCubecl.state(one)

    assert ExCubecl.run(other, %{}, state: state) ==
             {:error, "the state was made for another file"}

    assert ExCubecl.run(one, %{}, state: state) == {:ok, %{}}
  end

  test "a jitted function keeps its own options, unless export is given others", %{path: path} do
    fun = &Nx.exp(Nx.add(Nx.sin(&1), &1))
    {plain, args} = {ExCubecl.jit(fun, optimize: false), [Nx.template({8}, :f32)]}

    kernels = fn opts ->
      :ok = ExCubecl.export([fused: {fun, args}, plain: {plain, args}], path, opts)
      {:ok, program} = ExCubecl.load(path)

      for name <- [:fused, :plain] do
        {:ok, entry} = ExCubecl.Export.entry(program, name)
        length(ExCubecl.Program.kernels(entry))
      end
    end

    assert Enum.map([[], [optimize: true], [optimize: false]], kernels) == [
             [1, 3],
             [1, 1],
             [3, 3]
           ]
  end

  test "names are paths, with a position only where they need one", %{path: path} do
    x = Nx.template({2}, :f32)
    assert names(fn _weight, x -> x end, [1.0, x], path) == {["1"], ["0"]}

    assert names(&{&1.a, %{"b" => {&1.a}}}, [%{a: x, c: %{0 => {x, x}}}], path) ==
             {["a", "c.0.0", "c.0.1"], ["0", "1.b.0"]}

    assert names(fn a, _opts, _b -> a.x end, [%{x: x, y: x}, [], %{x: x}], path) ==
             {["0.x", "y", "2.x"], ["0"]}

    assert names(fn _pair, b -> b end, [{x, x}, x], path) == {["0", "0.1", "1"], ["0"]}
    assert names(& &1.a, [%{:a => x, "a" => x}], path) == {["0.a", "0.a~2"], ["0"]}
  end

  test "a struct's tensors are named by their fields", %{path: path} do
    x = Nx.template({2}, :f32)
    pair = %ExCubecl.Test.Pair{second: x, first: {x}}
    assert names(& &1, [pair], path) == {["second", "first.0"], ["second", "first.0"]}
  end

  test "wrong entries and state are refused", %{path: path} do
    main = {& &1, [%{x: Nx.template({2}, :f32)}]}
    wider = {& &1, [%{x: Nx.template({3}, :f32)}]}

    for {entries, opts, expected} <- [
          {[], [], "at least one entry"},
          {[a: main, a: main], [], "two entries are named a"},
          {[main], [], "expected entries such as"},
          {[a: main, b: {& &1, []}], [], "entry b: expected a list of 1 argument"},
          {[a: main], [device: :gpu], "Choose the file's plans with :devices"},
          {[a: main], [optimize: 0], "a boolean for :optimize"},
          {[a: main], [states: "x"], "Did you mean :state?"},
          {[a: main], [state: "y"], "the state y is no input"},
          {[a: main, b: wider], [state: :x], "the state x is both a"}
        ] do
      assert {:error, message} = ExCubecl.export(entries, path, opts)
      assert message =~ expected
    end
  end
end
