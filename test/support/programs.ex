defmodule ExCubecl.Programs do
  @moduledoc false
  # Small programs on f32 vectors, from traces written out by hand, for the tests that need no Nx.

  alias ExCubecl.Program

  @spec floats([number()]) :: binary()
  def floats(numbers), do: for(number <- numbers, into: <<>>, do: <<number::float-32-native>>)

  @spec compile(tuple(), ExCubecl.Device.t()) :: Program.t()
  def compile(trace, device \\ :cpu), do: Program.compile(trace, device, true)

  @doc "`{x * y + x, sum(x * y + x)}`"
  @spec multiply_add(pos_integer()) :: tuple()
  def multiply_add(len) do
    vector = vector(len)

    {[vector, vector],
     [
       {{:parameter, 0}, [], [vector]},
       {{:parameter, 1}, [], [vector]},
       {{:binary, :multiply}, [0, 1], [vector]},
       {{:binary, :add}, [2, 0], [vector]},
       {{:reduce, :sum, [0]}, [3], [{:f32, false, []}]}
     ], [3, 4]}
  end

  @doc "Its argument."
  @spec identity(pos_integer()) :: tuple()
  def identity(len), do: {[vector(len)], [{{:parameter, 0}, [], [vector(len)]}], [0]}

  @doc "Twice what callback 7 gives for twice its argument."
  @spec callback(pos_integer()) :: tuple()
  def callback(len) do
    vector = vector(len)

    {[vector],
     [
       {{:parameter, 0}, [], [vector]},
       {{:binary, :add}, [0, 0], [vector]},
       {{:call, 7, "ask"}, [1], [vector]},
       {{:binary, :add}, [2, 2], [vector]}
     ], [3]}
  end

  @doc "Negates its argument for as long as its sum is a number."
  @spec endless(pos_integer()) :: tuple()
  def endless(len) do
    vector = vector(len)

    {[vector],
     [
       {{:parameter, 0}, [], [vector]},
       {{:parameter, 0}, [], [vector]},
       {{:reduce, :sum, [0]}, [1], [{:f32, false, []}]},
       {{:compare, :equal, :f32}, [2, 2], [{:u8, false, []}]},
       {{:parameter, 0}, [], [vector]},
       {{:unary, :negate}, [4], [vector]},
       {{:while, 3, [5]}, [0], [vector]}
     ], [6]}
  end

  @doc "The greatest of `min(i, x)` for `i` below `len`, in one kernel that needs no memory."
  @spec long_kernel(pos_integer()) :: tuple()
  def long_kernel(len) do
    {[vector(1)],
     [
       {{:parameter, 0}, [], [vector(1)]},
       {{:iota, 0}, [], [vector(len)]},
       {{:binary, :min}, [1, 0], [vector(len)]},
       {{:reduce, :max, [0]}, [2], [{:f32, false, []}]}
     ], [3]}
  end

  defp vector(len), do: {:f32, false, [len]}
end
