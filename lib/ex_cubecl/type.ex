defmodule ExCubecl.Type do
  @moduledoc false
  # The table of element types: as Nx writes each, and as the native side stores it.

  import ExCubecl.Outcome

  @type t :: ExCubecl.type()

  # In the order of the C enum. A complex element is stored as a pair.
  @table [
    {{:f, 32}, :f32},
    {{:f, 64}, :f64},
    {{:s, 32}, :s32},
    {{:s, 64}, :s64},
    {{:u, 32}, :u32},
    {{:u, 8}, :u8},
    {{:s, 8}, :s8},
    {{:s, 16}, :s16},
    {{:u, 16}, :u16},
    {{:u, 64}, :u64},
    {{:f, 16}, :f16},
    {{:bf, 16}, :bf16},
    {{:f, 8}, :f8e5m2},
    {{:f8_e4m3fn, 8}, :f8e4m3},
    {{:s, 2}, :s2},
    {{:s, 4}, :s4},
    {{:u, 2}, :u2},
    {{:u, 4}, :u4},
    {{:c, 64}, :f32},
    {{:c, 128}, :f64}
  ]

  @spec all() :: [t(), ...]
  def all, do: unquote(Enum.map(@table, &elem(&1, 0)))

  @doc ~S'From any of `:f32`, `"f32"` and `{:f, 32}`.'
  @spec parse!(term()) :: t()
  def parse!(type),
    do: lookup(type) || expected!("one of the types #{Enum.map_join(all(), ", ", &name/1)}", type)

  @doc "Bytes per stored element. An integer of under 8 bits takes one."
  @spec size(t()) :: pos_integer()
  def size({_kind, bits}), do: max(div(bits, 8), 1)

  @spec complex?(t()) :: boolean()
  def complex?({kind, _bits}), do: kind == :c

  @doc "Such as `f32[2, 3]`."
  @spec describe(t(), tuple() | [non_neg_integer()]) :: String.t()
  def describe(type, shape) when is_tuple(shape), do: describe(type, Tuple.to_list(shape))
  def describe(type, shape), do: "#{name(type)}[#{Enum.join(shape, ", ")}]"

  @spec name(t()) :: String.t()
  @spec code(t()) :: non_neg_integer()
  @spec stored(t()) :: atom()
  @spec from_stored(atom(), complex? :: boolean()) :: t()
  for {{{kind, bits} = type, stored}, code} <- Enum.with_index(@table) do
    name = if kind == :f8_e4m3fn, do: "#{kind}", else: "#{kind}#{bits}"

    def name(unquote(type)), do: unquote(name)
    def code(unquote(type)), do: unquote(code)
    def stored(unquote(type)), do: unquote(stored)
    def from_stored(unquote(stored), unquote(kind == :c)), do: unquote(type)
    defp lookup(type) when type in unquote([type, name, String.to_atom(name)]), do: unquote(type)
  end

  defp lookup(_other), do: nil
end
