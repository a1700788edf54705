defmodule ExCubecl.ExplanationTest do
  use ExUnit.Case, async: true

  import ExCubecl.Programs

  alias ExCubecl.{Explanation, Profile, Program, TestDevices}

  test "says what was fused, and prints it" do
    explanation = Program.explain(compile(multiply_add(1000)))

    assert [%{device: :cpu, fallback: nil, wgsl: nil, ops: ops}] = explanation.kernels
    assert Enum.sort(ops) == ~w(add multiply reduce_sum)
    assert explanation.peak_bytes == 4004
    assert inspect(explanation) =~ "3 ops in 1 kernel on cpu, peak memory 4.0 kB"
    assert to_string(explanation) =~ ~r/== Graph.*== After rewriting.*== Kernel 1.*== Steps/s
  end

  test "draws each op inside its kernel, between the inputs and the outputs" do
    explanation = Program.explain(compile(multiply_add(8)))
    %{nodes: nodes, edges: edges} = explanation.drawing
    label = &elem(Enum.at(nodes, &1), 0)

    assert for({label, 0} <- nodes, do: label) == ["multiply", "add", "reduce_sum"]

    assert Enum.sort(for {from, to} <- edges, do: {label.(from), label.(to)}) == [
             {"add", "output 0: f32[8]"},
             {"add", "reduce_sum"},
             {"input 0: f32[8]", "add"},
             {"input 0: f32[8]", "multiply"},
             {"input 1: f32[8]", "multiply"},
             {"multiply", "add"},
             {"reduce_sum", "output 1: f32[]"}
           ]

    assert Explanation.to_mermaid(explanation) =~
             ~r/^flowchart TD.*subgraph k0.*"multiply".*end\n/s

    assert Explanation.to_dot(explanation) =~
             ~r/^digraph.*subgraph cluster_0 {.*"multiply".*}\n$/s
  end

  for {:gpu, _index} = device <- TestDevices.all() do
    test "gives a GPU kernel's WGSL" do
      for kernel <- Program.explain(compile(multiply_add(8), unquote(device))).kernels do
        assert kernel.device == unquote(device)
        assert kernel.wgsl =~ ~r/^\/\/ Dispatch 1 of \d.*^@compute.*^  let .*^}\n/ms
      end
    end
  end

  @tag :tmp_dir
  test "a profile counts launches across a callback, and writes a trace", %{tmp_dir: folder} do
    profile =
      Program.profile(compile(callback(4)), [floats([1, 2, 3, 4])], fn _id, inputs -> inputs end)

    assert [%{calls: 1, bytes: 32}, %{calls: 1}] = profile.kernels
    assert inspect(profile) =~ ~r/share +time +calls +kernel +shapes +GFLOP\/s +GB\/s +where/

    path = Path.join(folder, "trace.json")
    Profile.write_trace(profile, path)

    assert %{"traceEvents" => [_process, track, first, second]} = :json.decode(File.read!(path))
    assert %{"name" => "thread_name", "args" => %{"name" => "cpu kernels"}, "tid" => tid} = track
    assert %{"ph" => "X", "name" => "1. " <> _, "tid" => ^tid} = first
    assert first["ts"] + first["dur"] <= second["ts"]
  end
end
