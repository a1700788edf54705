defmodule ExCubecl.RecompileTest do
  # A handler and a captured log take in every process.
  use ExUnit.Case, async: false

  import ExUnit.CaptureLog
  import Nx.Defn

  alias ExCubecl.{Backend, Cache}
  alias ExCubecl.Defn.Recompiles

  setup do
    handler = :telemetry_test.attach_event_handlers(self(), [[:ex_cubecl, :compile]])
    Application.put_env(:ex_cubecl, :recompile_warning, true)

    on_exit(fn ->
      :telemetry.detach(handler)
      Application.put_env(:ex_cubecl, :recompile_warning, false)
    end)
  end

  defn scale(inputs, opts \\ []), do: inputs.ids * opts[:by]

  defp compiled(fun, args, opts \\ []) do
    ExCubecl.jit_apply(fun, args, opts)
    assert_received {[_, :compile], _, _, %{function: function, changes: changes}}
    {function, changes}
  end

  defp changes(fun, args, opts \\ []), do: elem(compiled(fun, args, opts), 1)

  test "a compile names the function, and the argument or option that changed" do
    ids = &%{ids: Nx.iota({1, &1})}
    assert compiled(&scale/2, [ids.(12), [by: 2]]) == {"ExCubecl.RecompileTest.scale/2", []}
    assert changes(&scale/2, [ids.(13), [by: 2]]) == ["ids went from s32[1, 12] to s32[1, 13]"]

    assert changes(&scale/2, [ids.(13), [by: 3]]) ==
             ["a captured value or option went from [by: 2] to [by: 3]"]

    assert changes(&scale/2, [Map.put(ids.(13), :mask, 1), [by: 3]], optimize: false) ==
             ["mask is new", "the option :optimize went from true to false"]

    Nx.Defn.default_options(compiler: ExCubecl)
    scale(ids.(1), by: 1)
    assert_received {[_, :compile], _, _, %{function: "ExCubecl.RecompileTest.scale/2"}}
  end

  test "or the captured value, without showing any that could be private" do
    adding = fn value, secret -> &Nx.add(&2, Nx.add(value, byte_size(secret) + length(&1))) end

    assert {"anonymous fn/2 in ExCubecl.RecompileTest." <> _, []} =
             compiled(adding.(1, "a"), [[], 0])

    assert changes(adding.(2, "a"), [[], 0]) == ["a captured value or option went from 1 to 2"]
    assert changes(adding.(2, "b"), [[], 0]) == ["a captured value changed"]

    assert [<<"several captured values or options changed, one from ", _::binary>>] =
             changes(adding.(3, "bc"), [[], 0])

    Cache.clear(Cache.Functions)
    changes(adding.(2, "b"), [[], 0])
    assert changes(adding.(2, "b"), [[], 0.0]) == ["argument 1 went from s32[] to f32[]"]
    changes(adding.(Nx.iota({3}), "b"), [[], 0.0])

    assert changes(adding.(Nx.tensor([4, 5, 6]), "b"), [[], 0.0]) ==
             ["a captured value changed, perhaps a tensor of s32[3]"]
  end

  test "functions that were typed in are told apart" do
    typed = &elem(Code.eval_string("\nfn x -> Nx.#{&1}(x, step) end", step: &2), 0)
    assert compiled(typed.(:add, 1), [0]) == {"anonymous fn/1 on line 2", []}
    assert changes(typed.(:subtract, 2), [0]) == []
    assert changes(typed.(:add, 3), [0]) == ["a captured value or option went from 1 to 3"]
  end

  test "a gradient is named after its function" do
    Nx.Defn.default_options(compiler: ExCubecl)

    for differentiate <- [&Nx.Defn.grad/2, &Nx.Defn.value_and_grad/2] do
      differentiate.(Nx.iota({7}, type: :f32), &Nx.variance/1)
      assert_received {[_, :compile], _, _, %{function: "the gradient of Nx.variance/1"}}
    end
  end

  test "an eager op is named too" do
    Nx.cbrt(Nx.from_binary(:binary.copy(<<1>>, 977), :u8, backend: Backend))
    assert_received {[_, :compile], _, _, %{function: "eager cbrt", changes: []}}
  end

  test "a function that keeps compiling gets one warning, which says why" do
    grows = ExCubecl.jit(&Nx.negate(&1.rows))

    call = fn sizes ->
      capture_log(fn -> for size <- sizes, do: grows.(%{rows: Nx.iota({size})}) end)
    end

    assert call.(1..9) == ""
    Cache.clear(Cache.Functions)
    assert call.(1..9) == ""
    assert [_before, warning] = String.split(call.(10..40), "[warning]")

    assert warning =~
             ~r/in ExCubecl.RecompileTest.* 10 times. This time, rows went from s32\[9\] to s32\[10\]/
  end

  test "compiles that were asked for, and eager ones, get none" do
    Nx.Defn.default_options(compiler: ExCubecl)

    assert capture_log(fn ->
             for size <- 1..12, line = Nx.iota({size}, backend: Backend) do
               ExCubecl.compile(&Nx.abs(Nx.abs(&1)), [line])
               Nx.reduce(line, 0, &Nx.add/2)
               Nx.Random.uniform(Nx.Random.key(1), shape: {size})
             end
           end) == ""
  end

  test "a library's defn gets none, and each of its models has a count of its own" do
    [{library, _code}] =
      Code.compile_string("""
      defmodule Axon.RecompileTest do
        import Nx.Defn
        defn helper(x), do: -x
        def build(model), do: &Nx.add(&1, model)
      end
      """)

    Nx.Defn.default_options(compiler: ExCubecl)
    predict = &Nx.Defn.jit(library.build(&1)).(Nx.iota({&2}))
    assert capture_log(fn -> for size <- 1..12, do: library.helper(Nx.iota({size})) end) == ""

    assert capture_log(fn -> for model <- 1..12, size <- 1..2, do: predict.(model, size) end) ==
             ""

    in_turns = capture_log(fn -> for size <- 3..12, model <- 1..2, do: predict.(model, size) end)
    assert [_before, _warning] = String.split(in_turns, "[warning]")
  end

  test "a function whose module keeps being reloaded, or that captures an unloaded one, gets none" do
    module = Module.concat(__MODULE__, "Edited")

    log =
      capture_log(fn ->
        for step <- 1..12 do
          [{^module, _code}] =
            Code.compile_string(
              "defmodule #{inspect(module)}, do: def(fun, do: &Nx.add(&1, #{step}))"
            )

          old = module.fun()
          assert changes(old, [0]) == []
          true = :code.delete(module)
          :code.purge(module)
          ExCubecl.compile(fn x, _old -> x end, [0, old])
          assert_received {[_, :compile], _, _, _}
        end
      end)

    assert log == ""
  end

  test "what is remembered is bounded" do
    for {count, captured} <- [{1100, "small"}, {60, :binary.copy("x", 100_000)}],
        index <- 1..count do
      {fun, _binding} = Code.eval_string("fn -> #{index} end")
      Recompiles.note(fun, outline(%{captured: [captured]}), :implied)
      assert %{entries: entries, bytes: bytes} = Recompiles.info()
      assert entries <= 1024 and bytes <= 4 * 2 ** 20
    end
  end

  defp outline(call), do: Map.merge(call, %{closure: 0, signature: 0, settings: {}, tensors: []})
end
