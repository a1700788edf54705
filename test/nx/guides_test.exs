defmodule ExCubecl.GuidesTest do
  # A guide may change the working directory and the configuration.
  use ExUnit.Case, async: false

  import ExUnit.CaptureIO

  alias ExCubecl.Test.Guide

  @moduletag :tmp_dir
  @moduletag :capture_log

  @notebook "docs/tour.livemd"
  @include Path.expand("native/ffi/include")
  @c_library System.get_env("EXCUBECL_C_LIBRARY")

  for path <- ["README.md" | Path.wildcard("docs/*.md")] do
    doctest_file(path)

    if Guide.blocks(path, "elixir") != [] do
      @tag skip: path == "docs/gpu.md" and ExCubecl.Device.all() == [:cpu] and "there is no GPU"
      test "the Elixir of #{path} runs", %{tmp_dir: folder} do
        # Bumblebee's models are for the examples and `make check-models`.
        blocks =
          Enum.reject(Guide.blocks(unquote(path), "elixir"), &(elem(&1, 0) =~ "Bumblebee."))

        assert Guide.run(blocks, unquote(path), folder) == :ok
      end
    end
  end

  test "the notebook runs", %{tmp_dir: folder} do
    cells = Guide.blocks(@notebook, "elixir")
    assert capture_io(fn -> Guide.run(cells, @notebook, folder) end) =~ "== Kernel 1"
  end

  @tag skip: is_nil(@c_library) and "only `make test` builds the C library"
  test "the C of docs/export.md runs the file that its Elixir writes", %{tmp_dir: folder} do
    Guide.run(Guide.blocks("docs/export.md", "elixir"), "docs/export.md", folder)
    flags = [@c_library | ~w(-o guide)] ++ system_libraries(:os.type())
    compile_c("docs/export.md", "", ~S'printf("%g", y);', flags, folder)
    assert System.cmd(Path.join(folder, "guide"), [], cd: folder) == {"19", 0}
  end

  @tag :unix
  test "the C of docs/mobile.md fits the header", %{tmp_dir: folder} do
    of_the_app = """
    extern void *instance, *physical_device, *device, *camera_image, *screen_image;
    extern uint32_t queue_family, queue_index, width, height;
    """

    compile_c("docs/mobile.md", of_the_app, "", ["-fsyntax-only"], folder)
  end

  @tag :unix
  test "the C of docs/apps.md fits the header", %{tmp_dir: folder} do
    compile_c("docs/apps.md", "", "", ["-fsyntax-only"], folder)
  end

  defp compile_c(path, declarations, ending, flags, folder) do
    File.write!(Path.join(folder, "guide.c"), """
    #include <stdio.h>
    #include "ex_cubecl.h"
    #{declarations}
    int main(void) {
    #{Enum.map_join(Guide.blocks(path, "c"), &elem(&1, 0))}#{ending}
    }
    """)

    flags = ["-Wall", "-Werror", "-I", @include, "guide.c" | flags]
    assert System.cmd("cc", flags, cd: folder, stderr_to_stdout: true) == {"", 0}
  end

  defp system_libraries({:unix, :darwin}),
    do: Enum.flat_map(~w(CoreGraphics Foundation IOKit Metal QuartzCore), &["-framework", &1])

  defp system_libraries(_other), do: ~w(-lpthread -ldl -lm)
end
