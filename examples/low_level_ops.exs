# One function per op, on references.
#
#     make example NAME=low_level_ops ARGS="--device gpu"

Code.require_file("support/options.exs", __DIR__)
Code.require_file("support/op_table.exs", __DIR__)

alias ExCubecl.NIF

Application.put_env(:ex_cubecl, :device, Examples.Options.device())

{:ok, x} = NIF.iota_tensor([2, 3], "s32", nil)
{:ok, squares} = NIF.multiply(x, x)
{:ok, sums} = NIF.sum_tensor(squares, axes: [1])
{:ok, <<first::native-32, second::native-32>>} = NIF.read_tensor(sums)
IO.puts("The rows of 0..5 squared sum to #{first} and #{second}")

rows = Examples.OpTable.rows()
Enum.each(rows, &Examples.OpTable.check!/1)
IO.puts("#{length(rows)} calls, of every function, agree with Nx.BinaryBackend")
