defmodule ExCubecl.ErrorsTest do
  use ExUnit.Case, async: true

  alias ExCubecl.{Backend, Error, Ops, Program}
  alias ExCubecl.Defn.Tracer

  setup do
    %{x: Nx.iota({2, 3}, type: :f32, backend: Backend)}
  end

  test "a window that is larger than its input is named, with what to do", %{x: x} do
    opts = [strides: [1, 2]]

    for {name, fun} <- [
          window_sum: &Nx.window_sum(&1, {1, 2}, [window_dilations: [1, 3]] ++ opts),
          window_max: &Nx.window_max(&1, {1, 4}, opts),
          window_reduce: &Nx.window_reduce(&1, 0, {1, 4}, opts, fn a, b -> Nx.add(a, b) end),
          window_scatter_min: &Nx.window_scatter_min(&1, Nx.iota({2, 1}), 0, {1, 4}, opts)
        ],
        call <- [fun, ExCubecl.jit(fun)] do
      message =
        ~r/for cpu: #{name}\(f32\[2, 3\].* spans \[1, 4\] .* only \[2, 3\]\. Pad the input/

      assert_raise Error, message, fn -> call.(x) end
    end
  end

  test "so is an op that complex numbers lack", %{x: x} do
    for {name, fun} <- [cumulative_max: &Nx.cumulative_max/1, top_k: &Nx.top_k/1] do
      message = ~r/#{name}\(c64\[2, 3\]\).* does not take complex numbers/
      assert_raise Error, message, fn -> fun.(Nx.complex(x, x)) end
    end
  end

  test "so is an elementwise op that the IR lacks", %{x: x} do
    {op, _operands} = Ops.callback(:zeta, [x])
    trace = Tracer.single(op, [{x.type, x.shape}], [{x.type, x.shape}])

    assert_raise Error, ~r/no operation zeta, .* newer Nx/, fn ->
      Program.compile(trace, :cpu, true)
    end
  end

  test "an eager op on a deallocated tensor names the op, the operands and the device", %{x: x} do
    Nx.backend_deallocate(x)

    assert_raise Error,
                 ~r/^add\(f32\[2, 3\], f32\[\]\) -> f32\[2, 3\] on cpu: .* deallocated/,
                 fn ->
                   Nx.add(x, Nx.f32(1))
                 end

    assert_raise Error, ~r/^cumulative_sum\(f32\[2, 3\]\)/, fn -> Nx.cumulative_sum(x) end
    assert inspect(x) =~ ~r/f32\[2\]\[3\]\s+\(deallocated\)/
  end

  test "wrong arguments get what was expected", %{x: x} do
    for {message, call} <- [
          {~r/template f32\[2, 3\], which has no data/,
           fn -> ExCubecl.profile(&Nx.exp/1, [Nx.to_template(x)]) end},
          {~r/a list of 1 argument for &Nx.exp\/1/, fn -> ExCubecl.explain(&Nx.exp/1, x) end},
          {~r/a list of 2 arguments/, fn -> ExCubecl.profile(&Nx.add/2, [x]) end},
          {~r/expected a function/, fn -> ExCubecl.explain(:exp, [x]) end},
          {~r/options as a keyword list/, fn -> ExCubecl.jit(&Nx.exp/1, :gpu) end},
          {~r/:max_concurrency/, fn -> ExCubecl.__partitions_options__(max_concurrency: 0) end},
          {~r/one scalar, got a tuple/, fn -> Nx.reduce(x, 0, &{&1, &2}) end}
        ] do
      assert_raise ArgumentError, message, call
    end

    assert {:error, "expected a path" <> _} = ExCubecl.export(&Nx.exp/1, [x], :file)
    assert {:error, "expected options" <> _} = ExCubecl.export(&Nx.exp/1, [x], "file", :gpu)
    assert {:error, "expected options" <> _} = ExCubecl.load("file", :gpu)
  end
end
