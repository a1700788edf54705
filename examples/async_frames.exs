# Blurs sixty 1080p frames in the background.
#
#     make example NAME=async_frames ARGS="--device gpu"

Code.require_file("support/options.exs", __DIR__)
Code.require_file("support/reference.exs", __DIR__)

alias Examples.Reference

opts = [device: Examples.Options.device()]
shape = [1080, 1920]
scene = :rand.bytes_s(1140 * 1920, :rand.seed_s(:exsss, 1)) |> elem(0)

# The camera pans down the scene, a row to a frame.
frames =
  for row <- 0..59 do
    {:ok, frame} = ExCubecl.buffer(binary_part(scene, row * 1920, 1080 * 1920), shape, :u8, opts)
    {frame, Reference.blank(shape, :u8, opts)}
  end

started = System.monotonic_time(:microsecond)
elapsed = fn -> (System.monotonic_time(:microsecond) - started) / 1000 end

ids =
  for {frame, blurred} <- frames do
    {:ok, id} = ExCubecl.submit("gaussian_blur", [frame], blurred)
    id
  end

{:ok, fence} = ExCubecl.submit("blur")
progress = Enum.frequencies_by(ids, &elem(ExCubecl.poll(&1), 1))
IO.puts("Submitted 60 frames in #{elapsed.()} ms: #{inspect(progress)}")

:ok = ExCubecl.wait(fence)
IO.puts("The fence completed after #{elapsed.()} ms")
true = Enum.all?(ids, &(ExCubecl.poll(&1) == {:ok, :completed} and ExCubecl.wait(&1) == :ok))

for {frame, blurred} <- frames do
  Reference.check!(blurred, frame |> Reference.image() |> Reference.blur())
end

IO.puts("Every frame agrees with the reference")
