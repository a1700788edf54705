# Finds the edges in a camera's NV12 frame, and writes a picture of the frame beside them.
#
#     make example NAME=camera ARGS="--device gpu edges.png"

Code.require_file("support/options.exs", __DIR__)
Code.require_file("support/reference.exs", __DIR__)
Code.require_file("support/scene.exs", __DIR__)

alias Examples.{Reference, Scene}

opts = [device: Examples.Options.device()]
[path] = Examples.Options.texts([Path.join(System.tmp_dir!(), "camera.png")])

{:ok, luma} = ExCubecl.buffer(Scene.luma(), [1080, 1920], :u8, opts)
{:ok, chroma} = ExCubecl.buffer(Scene.chroma(), [540, 960, 2], :u8, opts)
rgb = Reference.blank([1080, 1920, 3], :u8, opts)
{height, width} = {405, 720}
[small, smooth, edges] = for _stage <- 1..3, do: Reference.blank([height, width, 3], :u8, opts)

{:ok, pipeline} = ExCubecl.pipeline()
:ok = ExCubecl.pipeline_add(pipeline, "nv12_to_rgb", [luma, chroma], rgb)
:ok = ExCubecl.pipeline_add(pipeline, "resize", [rgb], small)
:ok = ExCubecl.pipeline_add(pipeline, "gaussian_blur", [small], smooth)
:ok = ExCubecl.pipeline_add(pipeline, "sobel", [smooth], edges)
{:ok, _ids} = ExCubecl.pipeline_run(pipeline)
{microseconds, {:ok, _ids}} = :timer.tc(fn -> ExCubecl.pipeline_run(pipeline) end)

Reference.check!(rgb, Reference.nv12_to_rgb(Reference.image(luma), Reference.image(chroma)))
Reference.check!(small, rgb |> Reference.image() |> Reference.resize(height, width))
Reference.check!(smooth, small |> Reference.image() |> Reference.blur())
Reference.check!(edges, smooth |> Reference.image() |> Reference.sobel())
IO.puts("A frame takes #{microseconds / 1000} ms, and every stage agrees with the reference")

# A PNG of 8-bit RGB, whose rows each begin with a 0 for "no filter".
halves = for buffer <- [small, edges], do: elem(ExCubecl.read(buffer), 1)

rows =
  for y <- 0..(height - 1), do: [0 | Enum.map(halves, &binary_part(&1, y * width * 3, width * 3))]

chunk = fn tag, data ->
  [<<byte_size(data)::32>>, tag, data, <<:erlang.crc32([tag, data])::32>>]
end

File.write!(path, [
  <<137, "PNG\r\n", 26, "\n">>,
  chunk.("IHDR", <<2 * width::32, height::32, 8, 2, 0, 0, 0>>),
  chunk.("IDAT", :zlib.compress(rows)),
  chunk.("IEND", <<>>)
])

IO.puts("Wrote #{path}")
