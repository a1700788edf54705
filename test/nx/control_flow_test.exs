defmodule ExCubecl.ControlFlowTest do
  use ExUnit.Case, async: true

  import ExCubecl.Test.Values
  import Nx.Defn

  alias Nx.Defn.Expr

  describe "while" do
    defn collatz(n) do
      while {n, steps = 0}, n != 1 do
        {if(rem(n, 2) == 0, do: div(n, 2), else: 3 * n + 1), steps + 1}
      end
    end

    test "runs until its condition fails, maybe never" do
      for n <- [1, 2, 27], do: assert_like_nx(&collatz/1, [Nx.tensor(n)])
    end

    defn shuffle(a, b, c, kept, count) do
      while {a, b, c, kept, count}, count > 0 do
        {b, a + c * kept, b, kept, count - 1}
      end
    end

    test "may permute, repeat and keep its state" do
      state = for seed <- 1..4, do: noise({5}, seed)
      for count <- 0..3, do: assert_like_nx(&shuffle/5, state ++ [Nx.tensor(count)])
    end

    defn fill_rows(rows, z) do
      while {rows, z}, i <- 1..(Nx.axis_size(rows, 0) - 1) do
        {row, z} = while({row = rows[i - 1], z}, _j <- 0..2, do: {row * z + Nx.iota({3}), z})
        {Nx.put_slice(rows, [i, 0], Nx.new_axis(row, 0)), z}
      end
    end

    test "nests, updates slices, and leaves its arguments as they were" do
      args = [noise({6, 3}, 0, :c64), Nx.tensor(Complex.new(0.5, 0.5))]
      assert_like_nx(&fill_rows/2, args)

      rows = Nx.backend_copy(hd(args), ExCubecl.Backend)
      ExCubecl.jit_apply(&fill_rows/2, [rows | tl(args)])
      assert_close(rows, hd(args), 0.0)
    end

    defn trace_states(inputs, mixer) do
      {states, _state, _step, _mixer} =
        while {states = Nx.broadcast(0, inputs), state = inputs[0], step = 0, mixer},
              x <- inputs do
          state = rem(Nx.dot(mixer, state) + x, 1009)
          {Nx.put_slice(states, [step, 0], Nx.new_axis(state, 0)), state, step + 1, mixer}
        end

      states
    end

    test "keeps every value through hundreds of thousands of small trips" do
      for width <- [3, 8] do
        inputs = for step <- 1..200_000, do: for(at <- 1..width, do: rem(step * at, 97))
        mixer = for row <- 1..width, do: for(column <- 1..width, do: rem(row * column, 5))
        dot = fn a, b -> Enum.sum(Enum.zip_with(a, b, &*/2)) end

        expected =
          Enum.scan(inputs, hd(inputs), fn x, state ->
            Enum.zip_with(mixer, x, &rem(dot.(&1, state) + &2, 1009))
          end)

        states = ExCubecl.jit_apply(&trace_states/2, [Nx.tensor(inputs), Nx.tensor(mixer)])
        assert Nx.to_list(states) == expected
      end
    end

    defn creep(x, step, opts \\ []) do
      while({x, step}, _i <- 1..opts[:trips], do: {x + step, step}) |> elem(0)
    end

    test "rounds a narrow float after each trip, however many there are" do
      for type <- [:f16, :bf16], trips <- [8, 63, 64, 1000] do
        # Each step is a quarter of the gap above 1.0.
        step = Nx.divide(Nx.Constants.epsilon(type), 4)
        args = [Nx.tensor([1, 1], type: type), step]

        for {mode, result} <- each_way(&creep(&1, &2, trips: trips), args),
            do: assert_close(result, hd(args), 0.0, {mode, type, trips})
      end
    end

    test "takes vectorized conditions" do
      assert_like_nx(&halve_below_one/1, [Nx.vectorize(Nx.tensor([0.5, 3.0, 100.0]), :batch)])
    end

    defn halve_below_one(x), do: while(x, x >= 1, do: x / 2)
  end

  describe "cond" do
    defn classify(x, y) do
      shared = Nx.exp(y)

      cond do
        x < 0 -> {shared, -1}
        x -> {shared * x, 1.5}
        true -> {0, Nx.sum(y)}
      end
    end

    test "takes the first true clause, of any type, and promotes the branches" do
      for x <- [-2.0, 0.0, 0.25], do: assert_like_nx(&classify/2, [Nx.tensor(x), noise({3})])
    end

    test "takes vectorized predicates" do
      assert_like_nx(&classify/2, [Nx.vectorize(Nx.tensor([-2.0, 0.0, 3.0]), :batch), noise({3})])
    end

    defn shared_loop(x, p, q) do
      ends_if_positive = while(x, x != 0, do: x - 1.0)
      if(p, do: ends_if_positive + 1, else: 5) + if(q, do: ends_if_positive + 2, else: 7)
    end

    test "does not run a loop that only branches not taken share" do
      assert_like_nx(&shared_loop/3, Enum.map([-1.0, 0, 0], &Nx.tensor/1))

      for p <- 0..1,
          q <- 0..1,
          do: assert_like_nx(&shared_loop/3, Enum.map([3.0, p, q], &Nx.tensor/1))
    end

    test "may have more clauses than branches may nest" do
      lookup = fn x ->
        clauses = for key <- 1..300, do: {Nx.equal(x, key), Nx.multiply(x, key)}
        Expr.cond(clauses, Nx.negate(x))
      end

      for {x, expected} <- [{1, 1}, {150, 22_500}, {300, 90_000}, {301, -301}],
          do: assert(elements(ExCubecl.jit(lookup).(x)) == [expected])
    end
  end

  describe "reduce with a function" do
    defn larger_magnitude(a, b), do: if(Nx.abs(a) > Nx.abs(b), do: a, else: b)
    defn squares(a, b), do: b + a * a
    defn compounded(a, b), do: b + a * b
    defn weighted(a, b), do: Nx.dot(Nx.stack([a, b]), Nx.tensor([1.0, 0.5]))
    defn halved_sum(a, b), do: halve_below_one(a + b)

    test "takes any body, on any axes" do
      for body <- [
            &Nx.add/2,
            &Nx.min/2,
            &squares/2,
            &compounded/2,
            &larger_magnitude/2,
            &weighted/2,
            &halved_sum/2
          ],
          opts <- [[], [axes: [1]], [axes: [0, 2], keep_axes: true]] do
        assert_like_nx(&Nx.reduce(&1, &2, opts, body), [noise({3, 4, 2}), Nx.tensor(0.25)])
      end
    end

    test "takes long axes in order" do
      decay = fn x, mean -> Nx.add(Nx.multiply(mean, 0.9), x) end

      for length <- [15, 16, 17, 100],
          do: assert_like_nx(&Nx.reduce(&1, 1.0, [axes: [1]], decay), [noise({3, length})])
    end

    test "is one kernel when the body only sums a term of each element" do
      sum = &Nx.reduce(&1, 1.0, [axes: [1]], fn a, b -> squares(a, b) end)
      assert [_] = ExCubecl.explain(sum, [Nx.template({64, 1000}, :f32)]).kernels
    end
  end

  describe "blocks" do
    defmodule Scaled do
      defstruct [:by]
    end

    defp scaled(x, y) do
      Nx.block(%Scaled{by: 3}, [x, y], {x, y}, fn %Scaled{by: by}, x, y ->
        {Nx.add(Nx.multiply(x, by), Nx.iota({3})), Nx.subtract(y, x)}
      end)
    end

    test "an unknown one runs its default, with its own parameters" do
      twice = fn x, y -> with {a, b} <- scaled(y, x), do: scaled(a, Nx.add(b, Nx.iota({3}))) end
      assert_like_nx(twice, [noise({3}, 1), noise({3}, 2)])
    end
  end
end
