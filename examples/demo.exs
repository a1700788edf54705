# Compiles a small transformer block with seeded weights, shows the kernels that it becomes,
# and times it with and without fusion. Without Nx, the block comes from its recorded graph.
#
#     make demo

defmodule Examples.Demo do
  @moduledoc false

  alias ExCubecl.{Explanation, Program, Recording}
  alias Nx.Defn.Composite

  @compile {:no_warn_undefined, [Nx, Composite, ExCubecl, Recording, Examples.TransformerBlock]}

  @recording Path.join(__DIR__, "support/transformer_block.graph")
  @runs 15
  @tolerance 1.0e-4

  def main(["--record"]) do
    {forward, templates} = block()
    Recording.record(forward, templates, @recording)
  end

  def main([]) do
    build = if Code.ensure_loaded?(Nx), do: &traced/1, else: &recorded/1
    fused = build.([])
    unfused = build.(optimize: false)
    IO.puts("A transformer block: #{Explanation.summary(fused.explanation)}\n")

    slow = report("Without fusion", unfused)
    fast = report("With fusion", fused)
    :io.format("~nFusion makes it ~.1f times as fast.~n", [slow / fast])
    check(fused.result, unfused.result)
  end

  defp block do
    Code.require_file("support/transformer_block.exs", __DIR__)
    {&Examples.TransformerBlock.forward/4, Examples.TransformerBlock.templates()}
  end

  defp traced(opts) do
    {forward, templates} = block()

    fill = fn %{shape: shape} ->
      values = seeded(Tuple.to_list(shape))
      values |> Nx.from_binary(:f32, backend: ExCubecl.Backend) |> Nx.reshape(shape)
    end

    :rand.seed(:exsss, 1)
    args = Enum.map(templates, &Composite.traverse(&1, fill))
    jitted = ExCubecl.jit(forward, opts)
    measure(ExCubecl.explain(forward, args, opts), fn -> Nx.to_binary(apply(jitted, args)) end)
  end

  defp recorded(opts) do
    program = Recording.load(@recording, opts)
    :rand.seed(:exsss, 1)
    inputs = for %{shape: shape} <- Program.signature(program).inputs, do: seeded(shape)
    measure(Program.explain(program), fn -> hd(Recording.run(program, inputs)) end)
  end

  # Normal values, scaled in a matrix so that a product with it keeps its input's size.
  defp seeded(shape) do
    scale = if match?([_rows, _columns], shape), do: hd(shape) ** -0.5, else: 1
    for _ <- 1..Enum.product(shape), into: <<>>, do: <<scale * :rand.normal()::float-32-native>>
  end

  defp measure(explanation, run) do
    times = for _ <- 1..@runs, do: elem(:timer.tc(run), 0)
    median = times |> Enum.sort() |> Enum.at(div(@runs, 2))
    %{explanation: explanation, milliseconds: median / 1000, result: run.()}
  end

  defp report(label, %{explanation: explanation, milliseconds: milliseconds}) do
    columns = [label, length(explanation.kernels), milliseconds, explanation.peak_bytes / 1.0e6]
    :io.format("~-15s ~3b kernels ~8.2f ms ~6.1f MB at most~n", columns)
    milliseconds
  end

  defp check(fused, unfused) do
    differences = Enum.zip_with(floats(fused), floats(unfused), &abs(&1 - &2))
    largest = Enum.max(differences)

    # A NaN or an infinity cuts the list of floats short.
    if largest > @tolerance or length(differences) * 4 != byte_size(fused) do
      raise "the fused and unfused results disagree"
    end

    :io.format("The results agree: ~b values differ by at most ~.2e.~n", [
      length(differences),
      largest
    ])
  end

  defp floats(binary), do: for(<<value::float-32-native <- binary>>, do: value)
end

Examples.Demo.main(System.argv())
