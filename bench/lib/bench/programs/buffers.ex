defmodule Bench.Programs.Buffers do
  @moduledoc "Named kernels on video frames beside OpenCV, and `run_kernel` beside the same jit call."

  import Bench.Input

  alias Bench.{Call, Program}

  # OpenCV works on bytes in fixed point, so it may round the other way.
  @one_level {:within, 1 / 200}

  @spec programs() :: [Program.t()]
  def programs do
    stencils() ++ resizes() ++ colours() ++ Enum.flat_map([{4}, {224, 224, 3}], &additions/1)
  end

  defp stencils do
    frames = [frame(:u8, {1080, 1920}), frame(:u8, {1080, 1920, 3}), frame(:f32, {1080, 1920})]
    odd = [frame(:u8, {723, 1283, 4}), frame(:f32, {723, 1283, 3})]

    Enum.map(frames, &blur(:blur, &1, 3)) ++
      Enum.map(odd, &blur(:blur_5, &1, 5)) ++
      [blur(:blur_9, frame(:u8, {480, 640, 3}), 9)] ++
      for frame <- frames, do: image(:sobel, {:sobel, [], []}, [frame], & &1)
  end

  defp blur(name, frame, size),
    do: image(name, {:blur, [size: size], [size: size]}, [frame], & &1)

  defp resizes do
    for type <- [:u8, :f32],
        {name, from, {height, width}} <- [
          {:resize, {1080, 1920, 3}, {405, 720}},
          {:resize, {723, 1283}, {500, 900}},
          {:resize_to_224, {720, 1280, 3}, {224, 224}},
          {:enlarge, {480, 640, 3}, {1080, 1440}}
        ] do
      shape = &(&1 |> put_elem(0, height) |> put_elem(1, width))
      call = {:resize, [], [height: height, width: width]}
      %{image(name, call, [frame(type, from)], shape) | check: check(type)}
    end
  end

  defp colours do
    # OpenCV clamps luma that is below black.
    planes = [integers({1080, 1920}, 16..235, :u8), frame(:u8, {540, 960, 2})]
    rgb = image(:nv12_to_rgb, {:nv12_to_rgb, [], []}, planes, &Tuple.insert_at(&1, 2, 3))

    grays =
      for type <- [:u8, :f32] do
        inputs = [frame(type, {1080, 1920, 3})]
        gray = image(:rgb_to_gray, {:rgb_to_gray, [], []}, inputs, &Tuple.delete_at(&1, 2))
        %{gray | check: check(type)}
      end

    [%{rgb | check: @one_level} | grays]
  end

  defp frame(:u8, shape), do: integers(shape, 0..255, :u8)
  defp frame(:f32, shape), do: uniform(shape, 0, 255)

  defp check(:u8), do: @one_level
  defp check(:f32), do: :same

  # `shape` gives the output's from the first input's.
  defp image(name, {kernel, params, peer_opts}, inputs, shape) do
    prepare = fn [first | _rest] = tensors ->
      output = Nx.broadcast(Nx.tensor(0, type: first.type), shape.(first.shape))
      %Call{run: kernel_call(kernel, tensors, output, params)}
    end

    peers = [{"OpenCV", {"buffers.#{kernel}", peer_opts}}]
    %Program{class: :buffers, name: name, inputs: inputs, prepare: prepare, peers: peers}
  end

  # Both have one peer, so their rows compare.
  defp additions(shape) do
    add = &Nx.add/2

    for {name, prepare} <- [
          add_by_run_kernel:
            &%Call{run: kernel_call(:elementwise_add, &1, hd(&1), %{}), fun: add, args: &1},
          add_by_jit: &Call.jitted(add, &1)
        ] do
      inputs = [normal(shape), normal(shape)]

      %Program{class: :buffers, name: name, inputs: inputs, prepare: prepare}
    end
  end

  # The call gives the first run's result to be checked, because making a tensor is no part of it.
  defp kernel_call(name, inputs, output, params) do
    [output | inputs] = for tensor <- [output | inputs], do: elem(ExCubecl.from_tensor(tensor), 1)
    {:ok, _id} = ExCubecl.run_kernel(name, inputs, output, params)
    {:ok, result} = ExCubecl.to_tensor(output)

    fn ->
      {:ok, _id} = ExCubecl.run_kernel(name, inputs, output, params)
      result
    end
  end
end
