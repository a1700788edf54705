defmodule ExCubecl.NxDoctestTest do
  use ExUnit.Case, async: true

  alias ExCubecl.Test.Examples

  # Each is a function, and text that only its excluded examples hold.
  @excluded [
    # Nx prints an f64 with the error of an f32 approximation. The op table checks the true value.
    {"Nx.erf_inv/1", "type: :f64"},
    # The eigenvalues 1 and -1 have one magnitude, so either may come first.
    {"Nx.LinAlg.eigh/2", "[[0, 1, 2], [1, 0, 2], [2, 2, 3]]"},
    # Nx prints 4.0000577 for an exact 4.0.
    {"Nx.LinAlg.pinv/2", "[[1, 1], [3, 4]]"}
  ]

  {excluded, examples} =
    Enum.split_with(Enum.flat_map([Nx, Nx.LinAlg, Nx.Random], &Examples.of/1), fn example ->
      Enum.any?(@excluded, fn {function, text} ->
        String.starts_with?(example.name, function) and Examples.mentions?(example, text)
      end)
    end)

  test "nearly every example runs" do
    assert unquote(length(excluded)) <= 4
    assert unquote(length(examples)) > 1000
  end

  # Under the evaluator, each op inside a `defn` is an eager call of the backend.
  for example <- examples do
    test example.name do
      Nx.default_backend(ExCubecl.Backend)

      for compiler <- [ExCubecl, Nx.Defn.Evaluator] do
        Nx.Defn.default_options(compiler: compiler)
        Examples.run(unquote(Macro.escape(example)))
      end
    end
  end
end
