defmodule ExCubecl.ComplexTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values

  # The values of C99's Annex G. Each is `re,im`, and `±` marks a sign that is left open. The columns
  # are the imaginary parts, and the rows the real ones, without the negatives for the symmetric.
  @reals ~w(-inf -3 -0 0 3 inf nan)
  @imaginaries ~w(0 3 inf nan)
  @odd [:sinh, :tanh, :asinh, :atanh]

  @tables [
    sqrt: """
    0,inf                  0,inf                  inf,inf                nan,±inf
    0,1.73205              0.788239,1.90298       inf,inf                nan,nan
    0,0                    1.22474,1.22474        inf,inf                nan,nan
    0,0                    1.22474,1.22474        inf,inf                nan,nan
    1.73205,0              1.90298,0.788239       inf,inf                nan,nan
    inf,0                  inf,0                  inf,inf                inf,nan
    nan,nan                nan,nan                inf,inf                nan,nan
    """,
    log: """
    inf,3.14159            inf,3.14159            inf,2.35619            inf,nan
    1.09861,3.14159        1.44519,2.35619        inf,1.5708             nan,nan
    -inf,3.14159           1.09861,1.5708         inf,1.5708             nan,nan
    -inf,0                 1.09861,1.5708         inf,1.5708             nan,nan
    1.09861,0              1.44519,0.785398       inf,1.5708             nan,nan
    inf,0                  inf,0                  inf,0.785398           inf,nan
    nan,nan                nan,nan                inf,nan                nan,nan
    """,
    exp: """
    0,0                    -0,0                   ±0,±0                  ±0,±0
    0.0497871,0            -0.0492888,0.00702595  nan,nan                nan,nan
    1,0                    -0.989992,0.14112      nan,nan                nan,nan
    1,0                    -0.989992,0.14112      nan,nan                nan,nan
    20.0855,0              -19.8845,2.83447       nan,nan                nan,nan
    inf,0                  -inf,inf               ±inf,nan               ±inf,nan
    nan,0                  nan,nan                nan,nan                nan,nan
    """,
    acos: """
    3.14159,-inf           3.14159,-inf           2.35619,-inf           nan,±inf
    3.14159,-1.76275       2.34231,-2.13862       1.5708,-inf            nan,nan
    1.5708,-0              1.5708,-1.81845        1.5708,-inf            1.5708,nan
    1.5708,-0              1.5708,-1.81845        1.5708,-inf            1.5708,nan
    0,-1.76275             0.799278,-2.13862      1.5708,-inf            nan,nan
    0,-inf                 0,-inf                 0.785398,-inf          nan,±inf
    nan,nan                nan,nan                nan,-inf               nan,nan
    """,
    acosh: """
    inf,3.14159            inf,3.14159            inf,2.35619            inf,nan
    1.76275,3.14159        2.13862,2.34231        inf,1.5708             nan,nan
    0,1.5708               1.81845,1.5708         inf,1.5708             nan,nan
    0,1.5708               1.81845,1.5708         inf,1.5708             nan,nan
    1.76275,0              2.13862,0.799278       inf,1.5708             nan,nan
    inf,0                  inf,0                  inf,0.785398           inf,nan
    nan,nan                nan,nan                inf,nan                nan,nan
    """,
    sinh: """
    0,0                    -0,0.14112             ±0,nan                 ±0,nan
    10.0179,0              -9.91762,1.42075       nan,nan                nan,nan
    inf,0                  -inf,inf               ±inf,nan               ±inf,nan
    nan,0                  nan,nan                nan,nan                nan,nan
    """,
    cosh: """
    1,0                    -0.989992,0            nan,±0                 nan,±0
    10.0677,0              -9.96691,1.41372       nan,nan                nan,nan
    inf,0                  -inf,inf               inf,nan                inf,nan
    nan,±0                 nan,nan                nan,nan                nan,nan
    """,
    tanh: """
    0,0                    0,-0.142547            nan,nan                nan,nan
    0.995055,0             0.99525,-0.00137863    nan,nan                nan,nan
    1,0                    1,-0                   1,±0                   1,±0
    nan,0                  nan,nan                nan,nan                nan,nan
    """,
    asinh: """
    0,0                    1.76275,1.5708         inf,1.5708             nan,nan
    1.81845,0              2.13862,0.771518       inf,1.5708             nan,nan
    inf,0                  inf,0                  inf,0.785398           inf,nan
    nan,0                  nan,nan                ±inf,nan               nan,nan
    """,
    atanh: """
    0,0                    0,1.24905              0,1.5708               0,nan
    0.346574,1.5708        0.163482,1.40115       0,1.5708               nan,nan
    0,1.5708               0,1.5708               0,1.5708               0,nan
    nan,nan                nan,nan                ±0,1.5708              nan,nan
    """
  ]

  # `f(z)` is `-i g(iz)`.
  @rotations [sin: :sinh, tan: :tanh, asin: :asinh, atan: :atanh]

  # Operands, then the result, in the functions that follow from those or at the ends of f32's range.
  @others [
    abs: ["inf,nan inf,0", "nan,-inf inf,0", "-inf,inf inf,0", "nan,3 nan,0", "-0,-0 0,0"],
    sign: ["inf,3 1,0", "-inf,inf -0.707107,0.707107", "3e38,3e38 0.707107,0.707107", "0,0 0,0"],
    expm1: ["-inf,3 -1,0", "-inf,inf -1,±0", "inf,3 -inf,inf", "inf,0 inf,0"],
    log1p: ["-1,0 -inf,0", "inf,nan inf,nan", "-inf,3 inf,3.14159"],
    sigmoid: ["-inf,3 ±0,±0", "inf,3 1,±0", "-1000,1 ±0,±0"],
    rsqrt: ["inf,inf 0,±0", "-inf,3 ±0,-0", "0,0 inf,nan"],
    sqrt: ["3e38,3e38 1.90298e19,7.88239e18"],
    log: ["3e38,3e38 88.9434,0.785398", "1,1e-10 5e-21,1e-10"],
    exp: ["89,0.8 3.12796e38,3.22066e38"],
    cosh: ["89.5,0.8 2.57857e38,2.65499e38"],
    tanh: ["30,1 1,1.59245e-26"],
    asinh: ["3e38,3e38 89.6366,0.785398"],
    acosh: ["-3e38,3e38 89.6366,2.35619"],
    atanh: [
      "1,0 inf,0",
      "1,1e-30 34.8853,0.785398",
      "1e10,1e10 5e-11,1.5708",
      "1e30,0 1e-30,1.5708"
    ],
    multiply: ["inf,3 2,1 inf,inf", "inf,0 2,0 inf,nan"],
    divide: [
      "3,1 inf,inf 0,-0",
      "3,1 nan,inf 0,-0",
      "inf,inf 2,0 inf,inf",
      "inf,nan 3e38,3e38 inf,-inf",
      "3,-1 0,0 inf,-inf",
      "inf,1 inf,1 nan,nan",
      "0,0 0,0 nan,nan",
      "3e38,3e38 3e38,3e38 1,0"
    ],
    pow: ["inf,3 -1.5,0 ±0,±0", "inf,3 1.5,0 inf,nan", "nan,nan 0,0 1,0", "0,0 1.5,0 0,0"]
  ]

  for device <- ExCubecl.TestDevices.all(),
      type <- [:c64, :c128],
      type == :c64 or device == :cpu do
    describe "in #{type} on #{inspect(device)}," do
      @describetag type: type, device: device, capture_log: true
      if device != :cpu, do: @describetag(:gpu)

      test "functions give C99's values at infinities, NaN and zeros", context do
        for {name, _table} <- @tables, do: check(name, rows(name), context)
      end

      test "so do the circular functions", context do
        for {name, hyperbolic} <- @rotations do
          check(name, for(row <- rows(hyperbolic), do: Enum.map(row, &over_i/1)), context)
        end

        check(:cos, for([z, w] <- rows(:cosh), do: [over_i(z), w]), context)
      end

      test "the other functions have their limits, and none overflows early", context do
        for {name, rows} <- @others, do: check(name, Enum.map(rows, &numbers/1), context)
      end
    end
  end

  # The table's operands and results, and their mirror images.
  defp rows(name) do
    results = numbers(@tables[name])
    operands = for re <- @reals, im <- @imaginaries, do: [re, im]
    upper = Enum.zip_with(Enum.take(operands, -length(results)), results, &[&1, &2])
    rows = upper ++ for(row <- upper, do: for([re, im] <- row, do: [re, negate(im)]))
    opposite = &Enum.map(&1, fn part -> negate(part) end)

    cond do
      name in @odd -> rows ++ for([z, w] <- rows, do: [opposite.(z), opposite.(w)])
      name == :cosh -> rows ++ for([z, w] <- rows, do: [opposite.(z), w])
      true -> rows
    end
  end

  defp check(name, rows, %{type: type, device: device}) do
    columns = Enum.zip_with(rows, & &1)
    args = for column <- Enum.drop(columns, -1), do: tensor(column, type)
    fun = &Nx.as_type(apply(Nx, name, Tuple.to_list(&1)), type)

    for {mode, result} <- each_way(fun, [List.to_tuple(args)], device),
        {row, %Complex{re: re, im: im}} <- Enum.zip(rows, elements(result)) do
      assert Enum.all?(Enum.zip_with([re, im], List.last(row), &matches?/2)),
             "#{mode} #{name} gave #{inspect({re, im})} for the row #{inspect(row)}"
    end
  end

  # From bytes, because arithmetic on the parts would mix them.
  defp tensor(numbers, type) do
    parts = Nx.tensor(Enum.map(List.flatten(numbers), &parse/1), type: real(type))
    Nx.from_binary(Nx.to_binary(parts), type)
  end

  defp real(:c64), do: :f32
  defp real(:c128), do: :f64

  defp numbers(text), do: for(number <- String.split(text), do: String.split(number, ","))
  defp over_i([re, im]), do: [im, negate(re)]

  defp negate("-" <> size), do: size
  defp negate("±" <> _size = either), do: either
  defp negate("nan"), do: "nan"
  defp negate(size), do: "-" <> size

  defp parse("nan"), do: :nan
  defp parse("inf"), do: :infinity
  defp parse("-inf"), do: :neg_infinity
  defp parse(text), do: elem(Float.parse(text), 0)

  defp matches?(actual, "±" <> size), do: matches?(actual, size) or matches?(actual, "-" <> size)

  defp matches?(actual, text) do
    case parse(text) do
      exact when is_atom(exact) or exact == 0 -> actual === exact
      near -> is_float(actual) and abs(actual - near) <= 2.0e-5 * abs(near)
    end
  end
end
