# Buffers and named kernels, which need no Nx.
#
#     make example NAME=buffers ARGS="--device gpu"

Code.require_file("support/options.exs", __DIR__)
Code.require_file("support/reference.exs", __DIR__)

alias Examples.Reference

opts = [device: Examples.Options.device()]

{:ok, buffer} = ExCubecl.buffer([1, 2, 3, 4], [4], :f32, opts)
{:ok, [4]} = ExCubecl.shape(buffer)
{:ok, "f32"} = ExCubecl.dtype(buffer)
{:ok, 16} = ExCubecl.size(buffer)
{:ok, bytes} = ExCubecl.read(buffer)
[1.0, 2.0, 3.0, 4.0] = values = for <<value::native-float-32 <- bytes>>, do: value
IO.puts("A buffer made from integers reads back as #{inspect(values)}")

# An output that is smaller by the kernel's size less one gets the valid region.
padded = Reference.draw([7, 7], :f32, opts, &Reference.noise/1)
blurred = Reference.blank([5, 5], :f32, opts)
output = Reference.blank([5, 5], :f32, opts)
{:ok, _id} = ExCubecl.run_kernel("gaussian_blur", [padded], blurred)
{:ok, _id} = ExCubecl.run_kernel("elementwise_add", [blurred], output)
Reference.check!(output, padded |> Reference.image() |> Reference.blur() |> Reference.crop(1))
IO.puts("7 x 7 blurred into 5 x 5, and copied, agrees with the reference")

input = Reference.draw([224, 224, 3], :f32, opts, &Reference.noise/1)
output = Reference.blank([224, 224, 3], :f32, opts)
{:ok, _id} = ExCubecl.run_kernel("elementwise_add", [input, input], output)
Reference.check!(output, input |> Reference.image() |> Reference.map(&(2 * &1)))
IO.puts("224 x 224 x 3 added to itself agrees with the reference")

{:error, reason} = ExCubecl.run_kernel("elementwise_add", [input, padded], output)
IO.puts("A mismatch is an error: #{reason}")
