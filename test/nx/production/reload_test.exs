defmodule ExCubecl.Production.ReloadTest do
  # Reloading empties a cache that other tests watch.
  use ExUnit.Case, async: false

  @compile {:no_warn_undefined, [__MODULE__.Caller]}

  setup do
    Code.put_compiler_option(:ignore_module_conflict, true)
    on_exit(fn -> Code.put_compiler_option(:ignore_module_conflict, false) end)
  end

  test "jit runs the new code at once, when a function or only its callee is recompiled" do
    for version <- 1..15 do
      define(Callee, "x + #{version}")

      if rem(version, 5) == 1,
        do: define(Caller, "#{inspect(__MODULE__.Callee)}.run(x) * #{version}")

      factor = version - rem(version - 1, 5)

      for _ <- 1..2 do
        assert Nx.to_number(ExCubecl.jit_apply(&__MODULE__.Caller.run/1, [0])) == version * factor
      end
    end
  end

  defp define(name, body) do
    module = inspect(Module.concat(__MODULE__, name |> Module.split() |> List.last()))
    Code.eval_string("defmodule #{module} do import Nx.Defn; defn run(x), do: #{body} end")
  end
end
