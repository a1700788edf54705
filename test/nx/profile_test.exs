defmodule ExCubecl.ProfileTest do
  # A block's profile takes in the runs of every process.
  use ExUnit.Case, async: false

  import ExCubecl.Test.Values, only: [noise: 2]
  import Nx.Defn

  alias ExCubecl.{Backend, Explanation, Profile, TestDevices}
  alias Nx.Defn.Expr

  doctest Profile.Groups

  # Marks its result as Axon does.
  deftransformp layer(tensor, kind), do: Expr.metadata(tensor, %{axon_layer: kind})

  defn block(x, weights) do
    hidden = x |> Nx.dot(weights.up) |> layer(:dense) |> Nx.tanh() |> layer(:tanh)
    hidden |> Nx.dot(weights.down) |> layer(:dense)
  end

  defn model(params, x), do: x |> block(params.blocks[0]) |> block(params.blocks[1])

  defn generate(params, x, count) do
    {_trip, _count, _params, x} =
      while {trip = 0, count, params, x}, trip < count do
        {trip + 1, count, params, model(params, x)}
      end

    x
  end

  defn recur(x, count) do
    {_trip, _count, x} =
      while {trip = 0, count, x}, trip < count do
        {trip + 1, count, Nx.sin(x + Nx.sum(x * 1.1) / 3)}
      end

    x
  end

  defp params do
    weights = &%{up: noise({64, 256}, &1), down: noise({256, 64}, &1 + 2)}
    %{blocks: %{0 => weights.(1), 1 => weights.(2)}}
  end

  defp input, do: noise({2, 3, 64}, 5)

  defp recorders,
    do:
      for({pid, nil} <- Registry.lookup(Profile.Recorder, :blocks), Process.alive?(pid), do: pid)

  defp products(profile),
    do: profile.groups |> Enum.filter(& &1.gflops) |> Enum.sort_by(& &1.shapes, :desc)

  for device <- TestDevices.all() do
    @tag :capture_log
    test "like kernels are grouped, with their shapes, layers and weights, on #{inspect(device)}" do
      profile = ExCubecl.profile(&generate/3, [params(), input(), 7], device: unquote(device))

      assert [up, down] = products(profile)
      assert %{shapes: "f32[2, 3, 64] × f32[64, 256]", kernels: 2, calls: 14} = up
      assert {up.layers, up.reads} == {~w(dense tanh), ~w(blocks.0.up blocks.1.up)}
      assert {down.shapes, down.layers} == {"f32[2, 3, 256] × f32[256, 64]", ["dense"]}

      assert_in_delta up.gflops * up.nanoseconds, 14 * 2 * 6 * 64 * 256, 1
      bytes = 14 * 4 * (6 * 64 + 64 * 256 + 6 * 256)
      assert_in_delta up.gigabytes_per_second * up.nanoseconds, bytes, 1

      assert inspect(profile) =~ "as the median of 5 runs"
      assert inspect(profile) =~ "100% ExCubecl.ProfileTest.generate/3"
      assert inspect(profile) =~ ~r/14  matmul ×2 .* dense, tanh of blocks\.\*\.up\n/
    end
  end

  test "a quantised weight keeps its name and shape" do
    params = ExCubecl.quantize(params(), bits: 8)
    assert [up, _down] = products(ExCubecl.profile(&generate/3, [params, input(), 2]))
    assert %{kind: "matmul_q8", shapes: "f32[2, 3, 64] × f32[64, 256]"} = up
    assert {up.layers, up.reads} == {~w(dense tanh), ~w(blocks.0.up blocks.1.up)}
  end

  test "functions that share a program keep their own labels" do
    for {kind, shape} <- [relu: {4, 6}, gelu: {24}] do
      fun = &(&1.x |> Nx.reshape(shape) |> Nx.exp() |> layer(kind) |> Nx.sort() |> Nx.flatten())
      [first | _] = ExCubecl.explain(fun, [%{x: Nx.template({24}, :f32)}]).kernels
      assert {first.layers, first.reads} == {["#{kind}"], ["x"]}
      assert first.outputs == [ExCubecl.Type.describe({:f, 32}, shape)]
    end
  end

  test "a lookup counts the bytes that it takes, not its table's" do
    args = [Nx.template({50_000, 16}, :f32), Nx.template({3}, :s32)]
    assert [%{bytes: bytes}] = ExCubecl.explain(&Nx.take/2, args).kernels
    assert bytes == 3 * 4 + 2 * 3 * 16 * 4
  end

  test "inspecting shows the slowest groups, and printing shows them all" do
    args = [List.to_tuple(for size <- 2..31, do: noise({size}, size))]
    fun = &(&1 |> Tuple.to_list() |> Enum.map(fn x -> Nx.sort(x) end) |> List.to_tuple())
    profile = ExCubecl.profile(fun, args, runs: 1)

    assert profile.groups == Enum.sort_by(profile.groups, & &1.nanoseconds, :desc)
    assert length(String.split(inspect(profile), "\n")) <= 24
    assert inspect(profile) =~ "15 other groups"
    assert length(Regex.scan(~r/ sort +f32/, to_string(profile))) == 30
    assert inspect(ExCubecl.explain(fun, args), limit: 4) =~ "and 26 more kernels"
  end

  test "each time is the median of the runs" do
    program = ExCubecl.Defn.program(&Nx.exp/1, [input()], [])
    [%{step: step}] = ExCubecl.Program.explain(program).kernels
    {:ok, times} = Agent.start_link(fn -> [900, 10, 30, 20, 40] end)
    next = fn -> Agent.get_and_update(times, &{hd(&1), tl(&1)}) end
    run = fn -> %{totals: [{step, 1, next.()}], events: []} end
    assert %{runs: 5, nanoseconds: 30} = Profile.Recorder.program(program, nil, run)
  end

  for device <- TestDevices.all() do
    @tag :capture_log
    test "a profiled loop gives the same bits, and is one entry, on #{inspect(device)}" do
      jitted = ExCubecl.jit(&recur/2, device: unquote(device))
      run = fn -> Nx.to_binary(jitted.(noise({2}, 1), 500)) end
      profile = ExCubecl.profile_block(run)
      assert profile.result == run.()
      assert %{calls: 1, ops: ops} = Enum.find(profile.groups, &(&1.kind == "loop"))
      assert "sin" in ops
    end
  end

  describe "a block" do
    test "takes in a serving's process, and nothing after it ends" do
      params = params()
      builder = fn opts -> &Nx.Defn.jit_apply(fn p, x -> model(p, x) end, [params, &1], opts) end
      serving = Nx.Serving.new(builder, compiler: ExCubecl)
      start_supervised!({Nx.Serving, serving: serving, name: __MODULE__.Serving, batch_size: 2})

      request = fn ->
        Nx.Serving.batched_run(__MODULE__.Serving, Nx.Batch.concatenate([input()]))
      end

      profile = ExCubecl.profile_block(fn -> for _ <- 1..3, do: request.() end, runs: 2)
      assert [%{calls: 6, reads: ~w(blocks.0.up blocks.1.up)}, %{calls: 6}] = products(profile)
      assert Enum.any?(profile.functions, &(&1.runs == 3 and &1.function =~ "ProfileTest"))
      assert Nx.to_binary(hd(profile.result)) == Nx.to_binary(request.())
      assert %{groups: [], result: :idle} = idle = ExCubecl.profile_block(fn -> :idle end)
      assert inspect(idle) =~ "0 kernels"
    end

    @tag :tmp_dir
    test "takes in eager ops and exported files, and writes one trace", %{tmp_dir: folder} do
      [file, trace] = for name <- ~w(model.excubecl trace.json), do: Path.join(folder, name)
      x = Nx.backend_copy(input(), Backend)
      :ok = ExCubecl.export(&model/2, [params(), Nx.to_template(x)], file)
      {:ok, program} = ExCubecl.load(file)

      profile = ExCubecl.profile_block(fn -> ExCubecl.run(program, [Nx.exp(Nx.exp(x))]) end)
      functions = for %{function: name, runs: runs} <- profile.functions, do: {name, runs}
      assert Enum.sort(functions) == [{"eager exp", 2}, {"entry main", 1}]

      Profile.write_trace(profile, trace)

      slices =
        for %{"ph" => "X"} = slice <- :json.decode(File.read!(trace))["traceEvents"], do: slice

      expected = List.duplicate("eager exp", 2) ++ List.duplicate("entry main", 4)
      assert Enum.map(slices, & &1["args"]["function"]) == expected
    end

    test "may nest or raise" do
      x = Nx.backend_copy(input(), Backend)
      outer = ExCubecl.profile_block(fn -> ExCubecl.profile_block(fn -> Nx.exp(x) end) end)
      for profile <- [outer, outer.result], do: assert([%{runs: 1}] = profile.functions)

      assert_raise RuntimeError, fn -> ExCubecl.profile_block(fn -> raise "no" end) end
      assert recorders() == []
    end

    test "stops recording when its caller ends, for any reason" do
      test = self()

      for reason <- [:kill, :normal] do
        block = fn ->
          send(test, {:recorders, recorders()})
          receive do: (:end -> Process.exit(self(), reason))
        end

        caller = spawn(fn -> ExCubecl.profile_block(block) end)
        assert_receive {:recorders, [recorder]}, 5000
        monitor = Process.monitor(recorder)
        send(caller, :end)
        assert_receive {:DOWN, ^monitor, :process, _pid, _reason}, 5000
      end
    end

    test "refuses bad arguments" do
      for {message, call} <- [
            {~r/no arguments/, fn -> ExCubecl.profile_block(&Nx.exp/1) end},
            {~r/profile_block/, fn -> ExCubecl.profile(Nx.Serving.jit(&Nx.exp/1), [1]) end},
            {~r/:runs to be/, fn -> ExCubecl.profile_block(fn -> 1 end, runs: 0) end},
            {~r/mean :runs/, fn -> ExCubecl.profile(&Nx.exp/1, [1], run: 3) end}
          ],
          do: assert_raise(ArgumentError, message, call)
    end
  end

  describe "a jitted function" do
    @tag :tmp_dir
    test "is explained, profiled and exported, with its own options", %{tmp_dir: folder} do
      fun = &Nx.exp(Nx.negate(&1))
      jitted = ExCubecl.jit(Nx.Defn.jit(fun), optimize: false)
      assert [_, _] = ExCubecl.explain(jitted, [input()]).kernels
      assert [_] = ExCubecl.explain(jitted, [input()], optimize: true).kernels
      assert [_, _] = ExCubecl.profile(jitted, [input()]).kernels

      path = Path.join(folder, "jitted.excubecl")
      assert ExCubecl.export(jitted, [Nx.to_template(input())], path) == :ok
      {:ok, program} = ExCubecl.load(path)
      {:ok, [result]} = ExCubecl.run(program, [input()])
      assert Nx.to_binary(result) == Nx.to_binary(ExCubecl.jit(fun).(input()))
    end

    test "from compile/3 is explained and profiled, on its own shapes" do
      compiled = ExCubecl.compile(&model/2, [params(), input()])
      assert [_, _, _, _] = ExCubecl.explain(compiled, [params(), input()]).kernels
      assert [_up, _down] = products(ExCubecl.profile(compiled, [params(), input()]))

      assert_raise ArgumentError, ~r/like those that/, fn ->
        ExCubecl.profile(compiled, [params(), 1])
      end

      assert {:error, "cannot trace a function from compile/3" <> _} =
               ExCubecl.export(compiled, [params(), input()], "unwritten")
    end
  end

  describe "a drawing" do
    @key "<b>\"a\"</b> & `|*x*\ndirection TB\\"

    defp keyed, do: [&Nx.dot(&1[@key], &1[@key]), [%{@key => noise({8, 8}, 1)}]]

    test "keeps a user's key as text" do
      explanation = apply(ExCubecl, :explain, keyed())
      [_all, label] = Regex.run(~r/n0\(\["(.*)"\]\)\n/, Explanation.to_mermaid(explanation))
      refute label =~ ~r/[<>"&`|*\\]|direction /

      decoded =
        Regex.replace(~r/#(\d+);/, label, fn _all, code -> <<String.to_integer(code)>> end)

      assert decoded == String.replace(@key, "\n", "\\x0A") <> ": f32[8,8]"

      assert Explanation.to_dot(explanation) =~
               ~S(label="<b>\"a\"</b> &amp; `|*x*\\x0Adirection TB\\: f32[8, 8]")

      assert Profile.to_svg(apply(ExCubecl, :profile, keyed())) =~
               "&#60;b&#62;\"a\"&#60;/b&#62; &#38; "
    end

    test "may be of some kernels, with the inputs that they read" do
      explanation = ExCubecl.explain(&model/2, [params(), input()])
      diagram = Explanation.to_mermaid(explanation, kernels: 2..3)
      assert Regex.scan(~r/subgraph k(\d)/, diagram, capture: :all_but_first) == [["1"], ["2"]]
      assert length(Regex.scan(~r/"blocks/, diagram)) == 2
    end

    if Code.ensure_loaded?(Kino) do
      test "and a table are what Livebook shows" do
        assert %{type: :grid, outputs: [%{type: :markdown}, chart, table]} =
                 Kino.Render.to_livebook(apply(ExCubecl, :profile, keyed()))

        assert %{type: :image, mime_type: "image/svg+xml"} = chart
        assert table.text =~ ~S(| `` <b>"a"</b> & `\|*x*\x0Adirection TB\ `` |)

        assert %{type: :grid, outputs: [%{text: table}, %{type: :js}]} =
                 Kino.Render.to_livebook(ExCubecl.explain(&model/2, [params(), input()]))

        assert table =~ "| 1. matmul on cpu | ` f32[2,3,64] × f32[64,256] ` |"
      end
    end
  end
end
