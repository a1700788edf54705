defmodule Bench.Programs.Scaling do
  @moduledoc "Programs of the other classes, each on 400, 4,000 and 40,000 rows of 500."

  import Bench.Input

  alias Bench.Program
  alias Bench.Programs.{Dense, Fused, Movement}

  @width 500

  @spec programs() :: [Program.t()]
  def programs do
    vector = normal({@width})

    for {module, name, others} <- [
          {Fused, :gelu, []},
          {Fused, :softmax, []},
          {Fused, :layer_norm, [vector, vector]},
          {Fused, :column_sums, []},
          {Movement, :transpose, []},
          {Movement, :cumulative_sum, []},
          {Dense, :matmul, [weights({@width, @width})]}
        ],
        rows <- [400, 4000, 40_000],
        program <- Program.jitted(:scaling, module, [{name, [normal({rows, @width}) | others]}]) do
      program
    end
  end
end
