defmodule ExCubecl.Elements do
  @moduledoc false
  # Nx's types and binaries, as the native side names and stores them. The two differ only for
  # sub-byte integers, which Nx packs and the native side gives a byte each.

  alias Nx.Tensor, as: T

  @typedoc "The type of the stored elements, whether they pair up as complex numbers, and the shape."
  @type tensor_type :: {atom(), boolean(), [non_neg_integer()]}

  @spec dtype(Nx.Type.t()) :: atom()
  def dtype({:f, 8}), do: :f8e5m2
  def dtype({:f8_e4m3fn, 8}), do: :f8e4m3
  def dtype({:c, 64}), do: :f32
  def dtype({:c, 128}), do: :f64

  for {kind, sizes} <- [
        s: [2, 4, 8, 16, 32, 64],
        u: [2, 4, 8, 16, 32, 64],
        f: [16, 32, 64],
        bf: [16]
      ],
      bits <- sizes do
    def dtype({unquote(kind), unquote(bits)}), do: unquote(:"#{kind}#{bits}")
  end

  def dtype(type), do: raise(ArgumentError, "ExCubecl does not support the type #{inspect(type)}")

  @doc "The shape with the vectorized axes in front."
  @spec shape(T.t(struct())) :: tuple()
  def shape(%T{vectorized_axes: [], shape: shape}), do: shape
  def shape(tensor), do: Nx.devectorize(tensor, keep_names: false).shape

  @spec tensor_type(T.t(struct()) | {Nx.Type.t(), tuple()}) :: tensor_type()
  def tensor_type(%T{type: type} = tensor), do: tensor_type({type, shape(tensor)})
  def tensor_type({{kind, _} = type, shape}), do: {dtype(type), kind == :c, Tuple.to_list(shape)}

  @doc "Bytes per stored element."
  @spec size(Nx.Type.t()) :: pos_integer()
  def size({_kind, bits}), do: max(div(bits, 8), 1)

  @spec to_stored(bitstring(), Nx.Type.t()) :: binary()
  def to_stored(data, {:s, bits}) when bits < 8,
    do: for(<<element::signed-size(^bits) <- data>>, into: <<>>, do: <<element>>)

  def to_stored(data, {:u, bits}) when bits < 8,
    do: for(<<element::size(^bits) <- data>>, into: <<>>, do: <<element>>)

  def to_stored(data, _type), do: data

  @spec from_stored(binary(), Nx.Type.t()) :: bitstring()
  def from_stored(data, {_kind, bits}) when bits < 8,
    do: for(<<element <- data>>, into: <<>>, do: <<element::size(bits)>>)

  def from_stored(data, _type), do: data

  @doc "The widest type of the same kind. A number is written in it, and then cast."
  @spec widest(Nx.Type.t()) :: Nx.Type.t()
  def widest({kind, _bits}) when kind in [:s, :u], do: {:s, 64}
  def widest({:c, _bits}), do: {:c, 128}
  def widest(_float), do: {:f, 64}

  @doc "The type that a number is written in, on its way to `type`."
  @spec number_type(term(), Nx.Type.t()) :: Nx.Type.t()
  def number_type(number, {kind, _bits}) when kind in [:s, :u] and not is_integer(number),
    do: {:f, 64}

  def number_type(_number, type), do: widest(type)

  @doc "A number as an element of an integer type of whole bytes, f32, f64 or a complex type."
  @spec encode(number() | Complex.t() | atom(), Nx.Type.t()) :: binary()
  def encode(number, {kind, bits}) when kind in [:s, :u], do: <<number::size(bits)-native>>
  def encode(number, {:f, bits}) when is_number(number), do: <<number::float-size(bits)-native>>
  def encode(:nan, {:f, _bits} = type), do: Nx.Type.nan_binary(type)
  def encode(:infinity, {:f, _bits} = type), do: Nx.Type.infinity_binary(type)
  def encode(:neg_infinity, {:f, _bits} = type), do: Nx.Type.neg_infinity_binary(type)
  def encode(%Complex{re: re}, {:f, _bits} = type), do: encode(re, type)

  def encode(%Complex{re: re, im: im}, {:c, bits}),
    do: encode(re, {:f, div(bits, 2)}) <> encode(im, {:f, div(bits, 2)})

  def encode(real, {:c, _bits} = type), do: encode(%Complex{re: real, im: 0.0}, type)
end
