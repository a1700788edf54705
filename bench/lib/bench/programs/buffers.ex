defmodule Bench.Programs.Buffers do
  @moduledoc "Named kernels on 1080p frames beside OpenCV, and `run_kernel` beside the same jit call."

  import Bench.Input

  alias Bench.{Call, Program}

  @spec programs() :: [Program.t()]
  def programs do
    frames = [
      integers({1080, 1920}, 0..255, :u8),
      integers({1080, 1920, 3}, 0..255, :u8),
      uniform({1080, 1920}, 0, 255)
    ]

    images = for name <- [:blur, :sobel], frame <- frames, do: image(name, frame, & &1)

    resize =
      image(:resize, uniform({1080, 1920, 3}, 0, 255), fn _frame ->
        Nx.broadcast(0.0, {405, 720, 3})
      end)

    images ++ [resize | Enum.flat_map([{4}, {224, 224, 3}], &additions/1)]
  end

  defp image(name, frame, output) do
    %Program{
      class: :buffers,
      name: name,
      inputs: [frame],
      prepare: fn [tensor] -> %Call{run: kernel_call(name, [tensor], output.(tensor))} end,
      peers: [{"OpenCV", {"buffers.#{name}", []}}]
    }
  end

  # Both have one peer, so their rows compare.
  defp additions(shape) do
    add = &Nx.add/2

    for {name, prepare} <- [
          add_by_run_kernel:
            &%Call{run: kernel_call(:elementwise_add, &1, hd(&1)), fun: add, args: &1},
          add_by_jit: &Call.jitted(add, &1)
        ] do
      inputs = [normal(shape), normal(shape)]

      %Program{class: :buffers, name: name, inputs: inputs, prepare: prepare}
    end
  end

  # The call gives the first run's result to be checked, because making a tensor is no part of it.
  defp kernel_call(name, inputs, output) do
    [output | inputs] = for tensor <- [output | inputs], do: elem(ExCubecl.from_tensor(tensor), 1)
    {:ok, _id} = ExCubecl.run_kernel(name, inputs, output)
    {:ok, result} = ExCubecl.to_tensor(output)

    fn ->
      {:ok, _id} = ExCubecl.run_kernel(name, inputs, output)
      result
    end
  end
end
