defmodule ExCubecl.BufferExamplesTest do
  # The examples read the command line, and one counts cache misses.
  use ExUnit.Case, async: false

  import ExUnit.CaptureIO

  # Sixty 1080p frames take over a minute on software Vulkan when the cores are busy.
  @moduletag timeout: :timer.minutes(10)

  @examples Path.expand("../../../examples", __DIR__)

  # Each example raises if a value differs from its reference.
  for device <- Enum.take(["cpu", "gpu"], length(ExCubecl.Device.all())),
      example <- ~w(buffers async_frames fused_pipeline camera) do
    @tag :capture_log
    test "#{example} on the #{device}" do
      picture = Path.join(System.tmp_dir!(), "camera-#{System.pid()}.png")
      argv = System.argv()

      on_exit(fn ->
        System.argv(argv)
        File.rm(picture)
      end)

      System.argv(["--device", unquote(device), picture])
      output = capture_io(fn -> Code.eval_file("#{unquote(example)}.exs", @examples) end)
      assert output =~ "agrees with the reference"
    end
  end
end
