# Takes a camera's NV12 frame to a classifier's logits in one pipeline.
#
#     make example NAME=camera_to_model ARGS="--device gpu"

Code.require_file("support/options.exs", __DIR__)
Code.require_file("support/reference.exs", __DIR__)
Code.require_file("support/scene.exs", __DIR__)

alias Examples.{Reference, Scene}

opts = [device: Examples.Options.device()]
{mean, std} = {[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]}

# The classifier stands in for any that takes normalised NCHW images. Each of its logits is the share
# of the pixels that are nearest to one colour.
colours = [sky: [90, 160, 230], grass: [40, 160, 40], wall: [250, 10, 10], sun: [255, 255, 0]]

palette =
  for {_name, rgb} <- colours do
    Enum.zip_with([rgb, mean, std], fn [level, mean, std] -> (level / 255 - mean) / std end)
  end

classify = fn palette, %{pixels: pixels} ->
  halves = palette |> Nx.pow(2) |> Nx.sum(axes: [1]) |> Nx.divide(2) |> Nx.reshape({4, 1, 1})
  scores = pixels |> Nx.conv(Nx.reshape(palette, {4, 3, 1, 1})) |> Nx.subtract(halves)
  is_nearest = Nx.equal(scores, Nx.reduce_max(scores, axes: [1], keep_axes: true))
  %{logits: Nx.mean(is_nearest, axes: [2, 3])}
end

path = Path.join(System.tmp_dir!(), "classifier-#{System.pid()}.excubecl")
args = [Nx.f32(palette), %{pixels: Nx.template({1, 3, 224, 224}, :f32)}]
:ok = ExCubecl.export(classify, args, path, devices: [opts[:device]])
{:ok, model} = ExCubecl.load(path, opts)
File.rm!(path)

# From here on nothing needs Nx.
{:ok, luma} = ExCubecl.buffer(Scene.luma(), [1080, 1920], :u8, opts)
{:ok, chroma} = ExCubecl.buffer(Scene.chroma(), [540, 960, 2], :u8, opts)

[rgb, square, small] =
  for {height, width} <- [{1080, 1920}, {1080, 1080}, {224, 224}],
      do: Reference.blank([height, width, 3], :u8, opts)

[scaled, planes, batch, logits] =
  for shape <- [[224, 224, 3], [3, 224, 224], [1, 3, 224, 224], [1, 4]],
      do: Reference.blank(shape, :f32, opts)

{:ok, pipeline} = ExCubecl.pipeline()
:ok = ExCubecl.pipeline_add(pipeline, "nv12_to_rgb", [luma, chroma], rgb)
:ok = ExCubecl.pipeline_add(pipeline, "crop", [rgb], square)
:ok = ExCubecl.pipeline_add(pipeline, "resize", [square], small, antialias: true)
statistics = [scale: 1 / 255, mean: mean, std: std]
:ok = ExCubecl.pipeline_add(pipeline, "normalize", [small], scaled, statistics)
:ok = ExCubecl.pipeline_add(pipeline, "transpose", [scaled], planes, axes: [2, 0, 1])
:ok = ExCubecl.pipeline_add(pipeline, "reshape", [planes], batch)
:ok = ExCubecl.pipeline_add(pipeline, model, %{pixels: batch}, %{logits: logits})
{:ok, _ids} = ExCubecl.pipeline_run(pipeline)
{microseconds, {:ok, _ids}} = :timer.tc(fn -> ExCubecl.pipeline_run(pipeline) end)

Reference.check!(rgb, Reference.nv12_to_rgb(Reference.image(luma), Reference.image(chroma)))
Reference.check!(square, rgb |> Reference.image() |> Reference.crop({0, 420}, {1080, 1080}))
Reference.check!(small, square |> Reference.image() |> Reference.resize(224, 224, :antialias))

{:ok, bytes} = ExCubecl.read(small)
gap = fn a, b -> a |> Enum.zip_with(b, &((&1 - &2) ** 2)) |> Enum.sum() end

nearest =
  for <<r, g, b <- bytes>> do
    pixel = Enum.zip_with([[r, g, b], mean, std], fn [x, mean, std] -> (x / 255 - mean) / std end)
    Enum.min_by(palette, &gap.(&1, pixel))
  end

{:ok, bytes} = ExCubecl.read(logits)
shares = for <<share::native-float-32 <- bytes>>, do: share

for {{name, _rgb}, colour, share} <- Enum.zip([colours, palette, shares]) do
  expected = Enum.count(nearest, &(&1 == colour)) / (224 * 224)
  if abs(share - expected) > 1.0e-4, do: raise("#{name} is #{share}, not #{expected}")
  IO.puts("#{name}: #{Float.round(100 * share, 1)}%")
end

IO.puts("A frame takes #{microseconds / 1000} ms, and every stage agrees with the reference")
