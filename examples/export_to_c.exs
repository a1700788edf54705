# Fits a line in Elixir, exports it, and runs the file from export_to_c.c, with no BEAM.
#
#     make example NAME=export_to_c

Nx.Defn.global_default_options(compiler: ExCubecl)

defmodule Line do
  import Nx.Defn

  defn predict({weights, bias}, x), do: Nx.dot(x, weights) + bias

  defn fit(x, y) do
    {line, _x, _y} =
      while {line = {Nx.broadcast(0.0, {2}), 0.0}, x, y}, _step <- 1..2000 do
        {weights, bias} = line
        {weights_slope, bias_slope} = grad(line, &Nx.mean((predict(&1, x) - y) ** 2))
        {{weights - 0.1 * weights_slope, bias - 0.1 * bias_slope}, x, y}
      end

    line
  end
end

# The points lie on 2a - b + 3.
line = Line.fit(Nx.f32([[0, 0], [1, 0], [0, 1], [1, 1]]), Nx.f32([3, 5, 2, 4]))

root = Path.expand("..", __DIR__)
{_output, 0} = System.cmd("make", ["--silent", "library"], cd: root, into: IO.stream())
folder = Path.join(root, "_build/c")

# The tensors of `line` are frozen in, and the template is the file's input.
:ok = ExCubecl.export(&Line.predict/2, [line, Nx.template({2}, :f32)], "#{folder}/line.excubecl")
IO.puts("Elixir: f(10, 4) = #{Nx.to_number(Line.predict(line, Nx.f32([10, 4])))}")

source = Path.join(__DIR__, "export_to_c.c")
flags = ~w(-Iinclude lib/libex_cubecl.a -lpthread -ldl -lm -o line)
{_output, 0} = System.cmd("cc", [source | flags], cd: folder)
{output, 0} = System.cmd("#{folder}/line", ["line.excubecl"], cd: folder)
IO.write(output)
