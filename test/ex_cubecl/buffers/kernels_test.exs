Code.require_file("../../../examples/support/reference.exs", __DIR__)

defmodule ExCubecl.KernelsTest do
  use ExUnit.Case, async: true

  import Examples.Reference

  @x [[1, -2, 3], [4, 5, -6]]
  @y [[2, 4, 1], [-1, 2, 3]]
  @grid [[[[1, 2, 3], [4, 5, 6], [7, 8, 9]]]]
  @taps [[[[1, 0], [0, 2]]]]

  # From Pillow 13's `Image.resize(size, Image.BILINEAR)`.
  @from_pillow [
    {[3, 4],
     [60.672, 128.2929, 108.331, 126.3651, 141.6623, 141.0588] ++
       [132.9588, 139.4662, 136.164, 106.6405, 125.6405, 127.5291]},
    {[1, 1], [125.1117]}
  ]

  # Name, inputs, parameters and the output, as nested lists.
  defp arrays do
    each = fn fun -> for row <- @x, do: Enum.map(row, fun) end
    softmax = fn row -> for x <- row, do: :math.exp(x) / Enum.sum(Enum.map(row, &:math.exp/1)) end
    transpose = &Enum.zip_with(&1, fn column -> column end)

    [
      {"elementwise_add", [@x], %{}, @x},
      {"elementwise_add", [@x, @y, @x], %{}, [[4, 0, 7], [7, 12, -9]]},
      {"elementwise_add", [[[10], [20]], [1, 2, 3]], %{}, [[11, 12, 13], [21, 22, 23]]},
      {"elementwise_sub", [[1], @x], %{}, [[0, 3, -2], [-3, -4, 7]]},
      {"elementwise_sub", [@x, @y], %{}, [[-1, -6, 2], [5, 3, -9]]},
      {"elementwise_mul", [@x, @y], %{}, [[2, -8, 3], [-4, 10, -18]]},
      {"elementwise_div", [@x, @y], %{}, [[0.5, -0.5, 3], [-4, 2.5, -2]]},
      {:relu, [@x], [], [[1, 0, 3], [4, 5, 0]]},
      {"sigmoid", [@x], %{}, each.(&(1 / (1 + :math.exp(-&1))))},
      {"tanh", [@x], %{}, each.(&:math.tanh/1)},
      {"softmax", [@x], %{}, Enum.map(@x, softmax)},
      {"softmax", [[1000, 1000]], %{}, [0.5, 0.5]},
      {"softmax", [@x], %{axis: 0}, @x |> transpose.() |> Enum.map(softmax) |> transpose.()},
      {"layer_norm", [[[1, 5]]], %{}, [[-2 / :math.sqrt(4.00001), 2 / :math.sqrt(4.00001)]]},
      {"layer_norm", [[[1, 5]], [3, 6], [10, 20]], %{"epsilon" => 5}, [[8, 24]]},
      {"matmul", [@x, transpose.(@y)], %{}, [[-3, 4], [22, -12]]},
      {"matmul", [[[[1, 2]], [[3, 4]]], [[[1], [1]], [[2], [0]]]], %{}, [[[3]], [[6]]]},
      {"matmul", [[[[1, 2]], [[3, 4]]], [[1], [10]]], %{}, [[[21]], [[43]]]},
      {"conv2d", [@grid, @taps], %{}, [[[[11, 14], [20, 23]]]]},
      {"conv2d", [@grid, @taps, [100]], [strides: 2, padding: :same],
       [[[[111, 103], [107, 109]]]]},
      {"conv2d", [@grid, @taps], %{strides: {3, 1}, padding: [{1, 0}, {0, 0}]}, [[[[4, 6]]]]},
      {"reduce_sum", [@x], %{}, [5]},
      {"reduce_sum", [@x], %{}, 5},
      {"reduce_max", [@x], %{axes: [-1]}, [3, 5]},
      {"reduce_min", [@x], %{axes: 0}, [[1, -2, -6]]},
      {"transpose", [@x], %{}, transpose.(@x)},
      {"transpose", [[@x]], %{axes: [1, 0, 2]}, [[[1, -2, 3]], [[4, 5, -6]]]},
      {"reshape", [@x], %{}, [[1, -2], [3, 4], [5, -6]]},
      {"cast", [@x], %{}, @x},
      {"normalize", [@x], %{scale: 2, mean: [0, 2, 4], std: [1, 2, 4]},
       [[2, -3, 0.5], [8, 4, -4]]},
      {"normalize", [@x], %{axis: 0, mean: [1, 4], std: 2}, [[0, -1.5, 1], [0, 0.5, -5]]}
    ]
  end

  for device <- ExCubecl.TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag opts: [device: device]

      test "the array kernels", %{opts: opts} do
        for {name, inputs, params, expected} <- arrays() do
          inputs = for list <- inputs, do: elem(ExCubecl.buffer(list, shape(list), :f32, opts), 1)
          output = blank(shape(expected), :f32, opts)
          assert {:ok, _id} = ExCubecl.run_kernel(name, inputs, output, params)
          {:ok, bytes} = ExCubecl.read(output)

          for {actual, wanted} <-
                Enum.zip(for(<<x::native-float-32 <- bytes>>, do: x), List.flatten([expected])) do
            assert_in_delta actual, wanted, 1.0e-5, "#{name} gave #{actual} for #{wanted}"
          end
        end
      end

      test "integers wrap, and a kernel may read its output", %{opts: opts} do
        {:ok, buffer} = ExCubecl.buffer([1, 200, 3, 4], [2, 2], :u8, opts)
        assert {:ok, _id} = ExCubecl.run_kernel("elementwise_add", [buffer, buffer], buffer)
        assert {:ok, _id} = ExCubecl.run_kernel("transpose", [buffer], buffer)
        assert ExCubecl.read(buffer) == {:ok, <<2, 6, 144, 8>>}
      end

      test "stencils replicate the edges of images of any size", %{opts: opts} do
        for {shape, from, to} <- [
              {[1, 1], :u8, :u8},
              {[2, 9, 2], :f32, :u8},
              {[9, 3], :u8, :f32},
              {[21, 70, 3], :u8, :u8},
              {[40, 37], :f32, :f32},
              {[12, 331, 3], :u8, :u8},
              {[11, 290], :f32, :f32}
            ] do
          {input, output} = {draw(shape, from, opts, &noise/1), blank(shape, to, opts)}

          for {name, params, expected} <- [
                {"blur", %{}, blur(image(input))},
                {"gaussian_blur", %{size: 5}, blur(image(input), [1, 4, 6, 4, 1])},
                {"gaussian_blur", %{size: 7, sigma: 2},
                 blur(image(input), for(x <- -3..3, do: :math.exp(-x * x / 8)))},
                {"sobel", %{}, sobel(image(input))}
              ] do
            assert {:ok, _id} = ExCubecl.run_kernel(name, [input], output, params)
            assert check!(output, expected) == :ok
          end
        end
      end

      test "a smaller output gets the valid region", %{opts: opts} do
        padded = draw([7, 7], :f32, opts, &noise/1)
        [blurred, output] = for _ <- 1..2, do: blank([5, 5], :f32, opts)
        assert {:ok, _id} = ExCubecl.run_kernel("gaussian_blur", [padded], blurred)
        assert {:ok, _id} = ExCubecl.run_kernel("elementwise_add", [blurred], output)
        assert check!(output, padded |> image() |> blur() |> crop(1)) == :ok
      end

      test "a u8 half rounds up", %{opts: opts} do
        {:ok, input} = ExCubecl.buffer([0, 2, 0, 0, 10, 0], [1, 6], :u8, opts)
        assert {:ok, _id} = ExCubecl.run_kernel("blur", [input], input)
        assert ExCubecl.read(input) == {:ok, <<1, 1, 1, 3, 5, 3>>}
      end

      test "resize goes up, down and both ways", %{opts: opts} do
        for {type, channels} <- [u8: [3], f32: []],
            [height, width] <- [[5, 7], [31, 50], [12, 9], [1, 40], [5, 18]],
            method <- [:bilinear, :nearest] do
          input = draw([12, 18 | channels], type, opts, &noise/1)
          output = blank([height, width | channels], type, opts)
          assert {:ok, _id} = ExCubecl.run_kernel("resize", [input], output, %{method: method})
          assert check!(output, resize(image(input), height, width, method)) == :ok
        end
      end

      test "antialiasing gives Pillow's values", %{opts: opts} do
        input =
          draw([7, 11], :f32, opts, fn {y, x, _c} -> rem(y * 37 + x * x * 11 + y * x * 5, 256) end)

        for {shape, expected} <- @from_pillow do
          output = blank(shape, :f32, opts)
          assert {:ok, _id} = ExCubecl.run_kernel("resize", [input], output, antialias: true)
          {{_height, width, 1} = size, _at} = image(output)

          assert check!(output, {size, fn {y, x, 0} -> Enum.at(expected, y * width + x) end}) ==
                   :ok
        end

        for [height, width] <- [[9, 31], [40, 17], [3, 200]] do
          {input, output} =
            {draw([40, 130, 3], :u8, opts, &noise/1), blank([height, width, 3], :u8, opts)}

          assert {:ok, _id} = ExCubecl.run_kernel("resize", [input], output, antialias: true)
          assert check!(output, resize(image(input), height, width, :antialias)) == :ok
        end
      end

      test "rgb_to_gray gives OpenCV's values, and ignores alpha", %{opts: opts} do
        pixels = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255], [12, 200, 97]]

        for alpha <- [[], [77]] do
          data = for _copy <- 1..30, pixel <- pixels, do: pixel ++ alpha
          {:ok, input} = ExCubecl.buffer(data, [2, 75, 3 + length(alpha)], :u8, opts)
          output = blank([2, 75], :u8, opts)
          assert {:ok, _id} = ExCubecl.run_kernel("rgb_to_gray", [input], output)
          assert ExCubecl.read(output) == {:ok, :binary.copy(<<76, 150, 29, 255, 132>>, 30)}
        end
      end

      test "crop takes the centre, or starts where it is told", %{opts: opts} do
        {input, output} = {draw([9, 12, 3], :u8, opts, &noise/1), blank([4, 6, 3], :f32, opts)}

        for {params, corner} <- [{[], {2, 3}}, {[top: 5, left: 0], {5, 0}}] do
          assert {:ok, _id} = ExCubecl.run_kernel("crop", [input], output, params)
          assert check!(output, crop(image(input), corner, {4, 6})) == :ok
        end
      end

      test "a cast to bytes truncates and saturates", %{opts: opts} do
        {:ok, input} = ExCubecl.buffer([-3, 1.9, 254.5, 1.0e9], [4], :f32, opts)
        output = blank([4], :u8, opts)
        assert {:ok, _id} = ExCubecl.run_kernel("cast", [input], output)
        assert ExCubecl.read(output) == {:ok, <<0, 1, 254, 255>>}
      end

      test "nv12_to_rgb follows the standards, at even and odd sizes", %{opts: opts} do
        for {height, width, type} <- [
              {6, 40, :u8},
              {4, 300, :u8},
              {5, 7, :u8},
              {1, 3, :u8},
              {2, 2, :f32}
            ] do
          y = draw([height, width], type, opts, &noise/1)
          uv = draw([div(height + 1, 2), div(width + 1, 2), 2], type, opts, &noise([&1]))
          {:ok, bytes} = ExCubecl.read(uv)

          {:ok, flat_uv} =
            ExCubecl.buffer(bytes, [div(height + 1, 2), 2 * div(width + 1, 2)], type, opts)

          rgb = blank([height, width, 3], type, opts)

          assert {:ok, _id} = ExCubecl.run_kernel("nv12_to_rgb", [y, uv], rgb)
          assert check!(rgb, nv12_to_rgb(image(y), image(uv))) == :ok

          assert {:ok, _id} =
                   ExCubecl.run_kernel("nv12_to_rgb", [y, flat_uv], rgb,
                     matrix: :bt709,
                     range: "full"
                   )

          assert check!(rgb, nv12_to_rgb(image(y), image(uv), :bt709_full)) == :ok
        end
      end

      test "an input from the CPU goes to the output's device", %{opts: opts} do
        {{:ok, input}, output} =
          {ExCubecl.buffer([1, 2], [2], :u8, device: :cpu), blank([2], :u8, opts)}

        assert {:ok, _id} = ExCubecl.run_kernel("elementwise_add", [input, input], output)
        assert ExCubecl.read(output) == {:ok, <<2, 4>>}
      end
    end
  end

  test "every kernel is listed" do
    images = ~w(gaussian_blur blur sobel resize crop nv12_to_rgb rgb_to_gray)

    assert ExCubecl.kernels() ==
             {:ok, Enum.uniq(for row <- arrays(), do: "#{elem(row, 0)}") ++ images}
  end

  test "a wrong call says what was expected, and leaves the output untouched" do
    output = draw([4, 4], :f32, [], &noise/1)
    {:ok, before} = ExCubecl.read(output)
    [x, wide, row] = for shape <- [[4, 4], [4, 5], [4]], do: blank(shape, :f32, [])
    {bytes, {:ok, complex}} = {blank([4, 4], :u8, []), ExCubecl.buffer([1, 2], [1], :c64)}
    {:ok, pipeline} = ExCubecl.pipeline()

    for {name, inputs, params, expected} <- [
          {"sharpen", [x], %{}, "expected one of elementwise_add, "},
          {7, [x], %{}, "expected a kernel's name"},
          {"relu", x, %{}, "expected a list of buffers"},
          {"relu", [x | x], %{}, "expected a list of buffers"},
          {"relu", [:x], %{}, "expected a buffer"},
          {"relu", [x], 7, "expected parameters"},
          {"relu", [x, x], %{}, "relu expects 1 input, got 2"},
          {"relu", [x], %{alpha: 1}, "no parameters"},
          {"relu", [wide], %{}, "an output of f32[4, 5], got f32[4, 4]"},
          {"relu", [bytes], %{}, "an output of u8"},
          {"relu", [complex], %{}, "real buffers"},
          {"elementwise_add", [], %{}, "1 or more inputs"},
          {"elementwise_add", [x, wide], %{}, "shapes broadcast, got f32[4, 4] and f32[4, 5]"},
          {"elementwise_add", [x, bytes], %{}, "inputs of one type"},
          {"cast", [row], %{}, "an output of f32[4], got f32[4, 4]"},
          {"normalize", [x], %{mean: [1, 2]}, "one for each of 4 channels, got [1, 2]"},
          {"normalize", [x], %{std: 0}, "std to be one positive number"},
          {"tanh", [bytes], %{}, "a float type"},
          {"softmax", [x], %{axis: 2}, "axis to be an axis of"},
          {"softmax", [x], %{axis: self()}, "a word or numbers for axis"},
          {"layer_norm", [x, x], %{}, "a gain of f32[4]"},
          {"matmul", [wide, x], %{}, "a second input of f32[5, 4]"},
          {"conv2d", [x, x], %{}, "an NCHW input"},
          {"reduce_sum", [x], %{axes: [0, -2]}, "distinct axes"},
          {"transpose", [x], %{axes: [0]}, "each axis"},
          {"reshape", [wide], %{}, "20 elements"},
          {"blur", [x], %{size: 4}, "size to be odd"},
          {"blur", [x], %{sigma: 0}, "sigma to be positive"},
          {"blur", [x], %{radius: 2}, "no parameter but size and sigma"},
          {"blur", [wide], %{}, "4 x 5 pixels, or 2 fewer each way"},
          {"sobel", [row], %{}, "[h, w] or [h, w, channels]"},
          {"resize", [x], %{method: :cubic}, "bilinear or nearest"},
          {"resize", [x], %{method: :nearest, antialias: true}, "the bilinear method"},
          {"crop", [wide], %{left: 2}, "left to be from 0 to 1"},
          {"crop", [blank([3, 4], :f32, [])], %{}, "an output within 3 x 4 pixels"},
          {"rgb_to_gray", [x], %{}, "3 or 4 channels"},
          {"nv12_to_rgb", [x, x], %{}, "a UV plane of f32[2, 4]"}
        ],
        call <- [
          &ExCubecl.run_kernel/4,
          &ExCubecl.submit/4,
          &ExCubecl.pipeline_add(pipeline, &1, &2, &3, &4)
        ] do
      assert {:error, message} = call.(name, inputs, output, params)
      assert message =~ expected
    end

    assert ExCubecl.pipeline_run(pipeline) == {:ok, []}
    assert ExCubecl.read(output) == {:ok, before}
  end

  defp shape([first | _] = list), do: [length(list) | shape(first)]
  defp shape(_number), do: []
end
