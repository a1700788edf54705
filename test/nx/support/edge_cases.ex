defmodule ExCubecl.Test.EdgeCases do
  @moduledoc """
  The corners of Nx where backends differ, and what ExCubecl gives there, as tests on one device:

      use ExCubecl.Test.EdgeCases, device: :cpu

  Each runs eagerly, fused and unfused, and must give exactly the listed elements.
  """

  import ExCubecl.Test.Values
  import ExUnit.Assertions

  @type row :: {String.t(), function(), [Nx.Tensor.t()], list()}

  @min_s32 -(2 ** 31)

  defmacro __using__(opts) do
    quote bind_quoted: [opts: opts, cases: __MODULE__] do
      for {name, _fun, _args, _expected} <- cases.rows() do
        test name, do: unquote(cases).check(unquote(name), unquote(opts[:device]))
      end
    end
  end

  @spec check(String.t(), term()) :: :ok
  def check(name, device) do
    {_name, fun, args, expected} = List.keyfind!(rows(), name, 0)

    for {mode, result} <- each_way(fun, args, device),
        do: assert({mode, elements(result)} === {mode, expected})

    :ok
  end

  @spec rows() :: [row()]
  def rows, do: not_a_number() ++ integers() ++ casts() ++ indexing() ++ floats() ++ empty()

  defp t(data, type \\ nil), do: Nx.tensor(data, type: type, backend: Nx.BinaryBackend)

  defp not_a_number do
    nan = t([1.0, :nan, 2.0, :nan, 2.0])
    unordered = t([0.0, :nan, -0.0, :infinity, -1.0, 0.0])

    [
      {"max keeps NaN", &Nx.max/2, [t([:nan, 1.0]), t([1.0, :nan])], [:nan, :nan]},
      {"min keeps NaN", &Nx.min/2, [t([:nan, 1.0]), t([1.0, :nan])], [:nan, :nan]},
      {"reduce_max keeps NaN", &Nx.reduce_max/1, [nan], [:nan]},
      {"reduce_min keeps NaN", &Nx.reduce_min/1, [nan], [:nan]},
      {"window_max keeps NaN", &Nx.window_max(&1, {2}), [t([1.0, 2.0, :nan])], [2.0, :nan]},
      {"cumulative_max orders the zeros as max does", &Nx.divide(1, Nx.cumulative_max(&1)),
       [t([-0.0, 0.0, -0.0])], [:neg_infinity, :infinity, :infinity]},
      {"cumulative_max keeps NaN", &Nx.cumulative_max/1, [t([1.0, :nan, 2.0])],
       [1.0, :nan, :nan]},
      {"argmax of 1, NaN, 2", &Nx.argmax/1, [t([1.0, :nan, 2.0])], [1]},
      {"argmin finds the first NaN", &Nx.argmin/1, [nan], [1]},
      {"argmax finds the first NaN for either tie", &Nx.argmax(&1, tie_break: :high), [nan], [1]},
      {"argmax of all -Inf", &Nx.argmax/1, [t([:neg_infinity, :neg_infinity])], [0]},
      {"clip keeps NaN", &Nx.clip(&1, 0, 1), [t([:nan, 2.0])], [:nan, 1.0]},
      {"sign keeps NaN and zeros", &Nx.sign/1, [t([:nan, -0.0, -2.0])], [:nan, -0.0, -1.0]},
      {"NaN is true", &Nx.select(&1, 1, 2), [t([:nan, -0.0])], [1, 2]},
      {"NaN is not greater or equal", &Nx.greater_equal(&1, &1), [t([:nan, 1.0])], [0, 1]},
      {"x * 0 keeps NaN", &Nx.multiply(&1, 0), [t([:infinity, -1.0])], [:nan, -0.0]},
      {"x - x keeps NaN", &Nx.subtract(&1, &1), [t([:infinity, 1.0])], [:nan, 0.0]},
      {"sort puts NaN last", &Nx.sort/1, [unordered], [-1.0, 0.0, -0.0, 0.0, :infinity, :nan]},
      {"argsort is stable", &Nx.argsort/1, [unordered], [4, 0, 2, 5, 3, 1]},
      {"argsort is stable downwards", &Nx.argsort(&1, direction: :desc), [unordered],
       [1, 3, 0, 2, 5, 4]}
    ]
  end

  defp integers do
    counts = t([31, 32, 100, -1])

    [
      {"signed x / 0", &Nx.quotient/2, [t([7, -7, 0]), t([0, 0, 0])], [-1, -1, -1]},
      {"unsigned x / 0", &Nx.quotient/2, [t([7], :u8), t([0], :u8)], [255]},
      {"64-bit x / 0", &Nx.quotient/2, [t([7], :u64), t([0], :u64)], [2 ** 64 - 1]},
      {"remainder by 0", &Nx.remainder/2, [t([7, -7]), t([0, 0])], [7, -7]},
      {"MIN / -1", &Nx.quotient/2, [t([@min_s32, -7]), t([-1, 2])], [@min_s32, -3]},
      {"narrow MIN / -1", &Nx.quotient/2, [t([-128], :s8), t([-1], :s8)], [-128]},
      {"remainder of MIN by -1", &Nx.remainder/2, [t([@min_s32, -7]), t([-1, 2])], [0, -1]},
      {"left shift by too much", &Nx.left_shift(1, &1), [counts], [@min_s32, 0, 0, 0]},
      {"right shift by too much", &Nx.right_shift(-8, &1), [counts], [-1, -1, -1, -1]},
      {"narrow shift by too much", &Nx.right_shift/2, [t(255, :u8), t([7, 8], :u8)], [1, 0]},
      {"negative integer powers", &Nx.pow(&1, -3), [t([1, -1, 2])], [1, -1, 0]},
      {"narrow integers wrap between ops", &Nx.quotient(Nx.add(&1, &1), 2), [t([200], :u8)],
       [72]},
      {"sum widens u8", &Nx.sum/1, [t([200, 200], :u8)], [400]},
      {"dot wraps u8", &Nx.dot(&1, &1), [t([200, 3], :u8)], [73]},
      {"u64 compares with signed by value", &Nx.greater/2,
       [t([2 ** 64 - 1, 0, 5], :u64), t([1, -1, 5])], [1, 1, 0]},
      {"u8 compares with a constant out of its range", &Nx.less(&1, 300), [t([255], :u8)], [1]}
    ]
  end

  defp casts do
    wild = t([300.7, -1.9, :nan, :infinity, :neg_infinity])

    [
      {"float to u8", &Nx.as_type(&1, :u8), [wild], [255, 0, 0, 255, 0]},
      {"float to s4", &Nx.as_type(&1, :s4), [wild], [7, -1, 0, 7, -8]},
      {"float to s64", &Nx.as_type(&1, :s64), [wild], [300, -1, 0, 2 ** 63 - 1, -(2 ** 63)]},
      {"integer to s8 wraps", &Nx.as_type(&1, :s8), [t([200, -129])], [-56, 127]},
      {"to bf16 rounds to even", &Nx.as_type(&1, :bf16), [t([257.0, 259.0, 257.5])],
       [256.0, 260.0, 258.0]},
      {"to f8 rounds to even", &Nx.as_type(&1, :f8), [t([1.125, 1.375, 1.0e6])],
       [1.0, 1.5, :infinity]},
      {"to e4m3 saturates", &Nx.as_type(&1, :f8_e4m3fn), [t([1000.0, -1000.0, :nan])],
       [448.0, -448.0, :nan]},
      {"an explicit cast rounds inside a kernel", &Nx.as_type(Nx.as_type(&1, :bf16), :f32),
       [t([257.0])], [256.0]},
      {"padding integers with a float", &Nx.pad(&1, 0.5, [{1, 0, 0}]), [t([1])], [0.5, 1.0]},
      {"put_slice promotes", &Nx.put_slice(&1, [1], &2), [t([-1, -1], :s8), t([255], :u8)],
       [-1, 255]},
      {"a constant keeps its digits beside f64", &Nx.multiply(&1, Nx.f64(0.1)), [t([1], :f64)],
       [0.1]}
    ]
  end

  defp indexing do
    {line, grid} = {t([10, 20, 30]), t([[0, 1, 2], [3, 4, 5]])}
    outside = t([[-1], [1], [3]])

    [
      {"gather clamps", &Nx.gather/2, [grid, t([[-1, 7], [9, -9]])], [2, 3]},
      {"gather clamps a huge u64", &Nx.gather/2, [line, t([[2 ** 64 - 1]], :u64)], [30]},
      {"take clamps", &Nx.take/2, [line, t([-5, 5])], [10, 30]},
      {"take_along_axis clamps", &Nx.take_along_axis(&1, &2, axis: 1), [grid, t([[9], [-9]])],
       [2, 3]},
      {"indexed_add skips", &Nx.indexed_add/3, [line, outside, t([1, 2, 3])], [10, 22, 30]},
      {"indexed_put skips", &Nx.indexed_put/3, [line, outside, t([1, 2, 3])], [10, 2, 30]},
      {"indexed_add sums repeats", &Nx.indexed_add/3, [line, t([[0], [0]]), t([1, 2])],
       [13, 20, 30]},
      {"slice clamps both ends", &Nx.slice(&1, [&2, &3], [1, 2]), [grid, t(-4), t(9)], [1, 2]},
      {"slice starts of mixed types", &Nx.slice(&1, [&2, &3], [1, 2]),
       [grid, t(1, :u8), t(1, :s64)], [4, 5]},
      {"put_slice clamps above", &Nx.put_slice(&1, [&2], &3), [line, t(9), t([1, 2])],
       [10, 1, 2]},
      {"put_slice clamps below", &Nx.put_slice(&1, [-9], &2), [line, t([1, 2])], [1, 2, 30]},
      {"window_scatter_max never picks padding",
       &Nx.window_scatter_max(&1, &2, 0, {2}, padding: [{1, 0}], strides: [2]),
       [t([-1, -3, -2]), t([5, 7])], [5, 0, 7]},
      {"dot on crossed axes", &Nx.dot(&1, [0, 1], &2, [1, 0]),
       [grid, t([[0, 1], [2, 3], [4, 5]])], [50]}
    ]
  end

  defp floats do
    [
      {"halves round away from zero", &Nx.round/1, [t([0.5, -0.5, 2.5, 0.49999997])],
       [1.0, -1.0, 3.0, 0.0]},
      {"division by zero", &Nx.divide/2, [t([1.0, -1.0, 0.0]), t(0.0)],
       [:infinity, :neg_infinity, :nan]},
      {"sqrt of a negative", &Nx.sqrt/1, [t([-1.0, 4.0])], [:nan, 2.0]},
      {"exp overflows", &Nx.exp/1, [t([1000.0, -1000.0])], [:infinity, 0.0]},
      {"powers of a negative base", &Nx.pow/2, [t(-2.0), t([3.0, 0.5, 0.0])], [-8.0, :nan, 1.0]},
      {"bf16 sums in f32", &Nx.sum(Nx.broadcast(&1, {4096})), [t(1.0, :bf16)], [4096.0]},
      {"f16 dot sums in f32", &Nx.dot(&1, &1), [t(List.duplicate(1.0, 4096), :f16)], [4096.0]},
      {"complex abs does not overflow", &Nx.abs/1, [t([Complex.new(2.0 ** 100, 0.0)])],
       [2.0 ** 100]},
      {"complex division does not overflow", &Nx.real(Nx.divide(&1, &1)),
       [t([Complex.new(2.0 ** 100, 2.0 ** 100)])], [1.0]},
      {"complex sqrt takes the side of the cut", &Nx.imag(Nx.sqrt(&1)),
       [t([Complex.new(-4.0, 0.0), Complex.new(-4.0, -0.0)])], [2.0, -2.0]}
    ]
  end

  defp empty do
    grid = t([[1.0, 2.0], [3.0, 4.0]])
    none = &Nx.pad(&1, 0, [{0, 0, 0}, {-1, -1, 0}])

    [
      {"an empty result", &Nx.exp(none.(&1)), [grid], []},
      {"sum of nothing", &Nx.sum(none.(&1), axes: [1]), [grid], [0.0, 0.0]},
      {"all of nothing", &Nx.all(none.(&1), axes: [1]), [grid], [1, 1]},
      {"dot over nothing", &Nx.dot(none.(&1), [1], none.(&1), [1]), [grid], [0.0, 0.0, 0.0, 0.0]},
      {"sort of nothing", &Nx.sort(none.(&1), axis: 1), [grid], []},
      {"joining nothing", &Nx.concatenate([none.(&1), &1], axis: 1), [grid],
       [1.0, 2.0, 3.0, 4.0]},
      {"padding nothing", &Nx.pad(none.(&1), 7, [{0, 0, 0}, {1, 0, 0}]), [grid], [7.0, 7.0]}
    ]
  end
end
