# Three stages that run as one kernel.
#
#     make example NAME=fused_pipeline ARGS="--device gpu"

Code.require_file("support/options.exs", __DIR__)
Code.require_file("support/reference.exs", __DIR__)

alias Examples.Reference

opts = [device: Examples.Options.device()]
shape = [1080, 1920]
frame = Reference.draw(shape, :f32, opts, &Reference.signed_noise/1)
[doubled, rectified, output] = for _stage <- 1..3, do: Reference.blank(shape, :f32, opts)

{:ok, pipeline} = ExCubecl.pipeline()
:ok = ExCubecl.pipeline_add(pipeline, "elementwise_add", [frame, frame], doubled)
:ok = ExCubecl.pipeline_add(pipeline, "relu", [doubled], rectified)
:ok = ExCubecl.pipeline_add(pipeline, "elementwise_add", [rectified, frame], output)

check = fn ->
  input = Reference.image(frame)
  Reference.check!(doubled, Reference.map(input, &(2 * &1)))
  Reference.check!(rectified, Reference.map(input, &max(2 * &1, 0)))
  Reference.check!(output, Reference.map(input, &(max(2 * &1, 0) + &1)))
end

{:ok, [_, _, _]} = ExCubecl.pipeline_run(pipeline)
check.()
{:ok, %{kernels: [kernel]}} = ExCubecl.pipeline_explain(pipeline)
IO.puts("One kernel computes #{Enum.join(kernel.ops, ", ")}, and writes all three outputs")

# The next frame goes into the same buffer.
{:ok, next} = ExCubecl.read(doubled)
:ok = ExCubecl.write(frame, next)
%{misses: compiled} = ExCubecl.stats().cache
{microseconds, {:ok, _ids}} = :timer.tc(fn -> ExCubecl.pipeline_run(pipeline) end)
%{misses: ^compiled} = ExCubecl.stats().cache
check.()

IO.puts(
  "A second run compiled nothing, took #{microseconds / 1000} ms, and agrees with the reference"
)

:ok = ExCubecl.pipeline_free(pipeline)
