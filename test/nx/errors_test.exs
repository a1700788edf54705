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

  # As from a checkpoint. Its memory is freed some time after its process ends.
  defp outlived(shape) do
    save = fn -> :erlang.term_to_binary(Nx.iota(shape, type: :f32, backend: Backend)) end
    saved = Task.await(Task.async(save))
    gone? = fn -> inspect(:erlang.binary_to_term(saved), limit: 1) =~ "unreachable" end

    assert Enum.any?(Stream.interval(5), fn _tick -> Task.await(Task.async(gone?)) end)
    :erlang.binary_to_term(saved)
  end

  @tag :tmp_dir
  test "a tensor whose data went with its process is refused at every entry point", context do
    %{x: x, tmp_dir: folder} = context
    [stale, weights] = for shape <- [{2, 3}, {64, 64}], do: outlived(shape)
    path = Path.join(folder, "add.excubecl")
    :ok = ExCubecl.export(&Nx.add/2, [x, Nx.to_template(x)], path)
    {:ok, program} = ExCubecl.load(path)
    donated = if Map.has_key?(stale, :donatable?), do: %{stale | donatable?: true}, else: stale

    for call <- [
          fn -> Nx.to_list(stale) end,
          fn -> Nx.add(x, stale) end,
          fn -> Nx.reshape(stale, {6}) end,
          fn -> Nx.LinAlg.qr(stale) end,
          fn -> Nx.reduce(stale, 0, &Nx.add/2) end,
          fn -> stale |> Nx.to_batched(1) |> Enum.to_list() end,
          fn -> Nx.backend_copy(stale, Backend) end,
          fn -> Nx.backend_transfer(stale) end,
          fn -> Nx.backend_transfer(stale, Backend) end,
          fn -> Nx.to_pointer(stale) end,
          fn -> Nx.serialize(stale) end,
          fn -> ExCubecl.jit(&Nx.add/2).(x, stale) end,
          fn -> ExCubecl.jit(&Nx.add/2).(x, donated) end,
          fn -> ExCubecl.compile(&Nx.exp/1, [x]).(stale) end,
          fn -> ExCubecl.profile(&Nx.exp/1, [stale]) end,
          fn -> ExCubecl.quantize(weights, bits: 8) end
        ] do
      error = assert_raise Error, ~r/read from disk. Use Nx.serialize/, call
      assert error.reason == :unreachable
    end

    for outcome <- [
          ExCubecl.export(&Nx.add/2, [stale, Nx.to_template(x)], path),
          ExCubecl.run(program, [stale]),
          ExCubecl.from_tensor(stale)
        ] do
      assert {:error, message} = outcome
      assert message =~ "read from disk"
    end

    assert inspect(stale) =~ "(unreachable)"
  end

  test "no message has the debug text of a Rust value" do
    long = Nx.template({2 ** 31 + 1}, :u8)

    for fun <- [&Nx.top_k/1, &Nx.sort/1, &Nx.argsort/1] do
      message =
        ~r/: cannot sort an axis of 2147483649 elements: the most is 2147483647, as indices are s32$/

      assert_raise Error, message, fn -> ExCubecl.explain(fun, [long]) end
    end

    {matrix, bytes} = {{{:f, 32}, {2, 3}}, {{:u, 8}, {2, 3}}}
    window = [{1, 1, 1, 0, 0}]

    for {op, inputs} <- [
          {{:pad, [{1, 1, 0}]}, [matrix, {{:f, 32}, {}}]},
          {{:dot, [1], [], [0], []}, [matrix, matrix]},
          {{:conv, window, 1, 1, {[0, 1, 2], [0, 1, 2], [0, 1, 2]}}, [matrix, matrix]},
          {{:window, :sum, window}, [matrix]},
          {{:slice, [9, 9], [1, 1]}, [matrix]},
          {{:unary, :population_count}, [matrix]},
          {{:binary, :left_shift}, [matrix, matrix]},
          {:bitcast, [bytes]},
          {:cholesky, [matrix]},
          {{:quantize, {3, 2, 3, true, :f32}}, [matrix]}
        ] do
      trace = Tracer.single(op, inputs, [matrix])
      error = assert_raise Error, fn -> Program.compile(trace, :cpu, true) end
      refute error.message =~ ~r/[{}]|[A-Z]\w*\(|\b[A-Z]\d|[a-z][A-Z]/
    end

    factors = &{Nx.sort(&1), Nx.cumulative_sum(&1), Nx.LinAlg.qr(&1), Nx.fft(&1)}
    refute to_string(ExCubecl.explain(factors, [Nx.template({40, 40}, :f32)])) =~ "{"
  end

  test "a closure may capture a tensor of Nx.BinaryBackend, but Nx refuses one of ours", %{x: x} do
    refusal = catch_error(ExCubecl.jit(&Nx.add(&1, x)).(1))
    assert Exception.message(refusal) =~ "two incompatible tensor implementations"
    copy = Nx.backend_copy(x, Nx.BinaryBackend)
    assert Nx.to_list(ExCubecl.jit(&Nx.add(&1, copy)).(1)) == [[1, 2, 3], [4, 5, 6]]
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
