defmodule ExCubecl.Elements do
  @moduledoc false
  # Nx's tensors and numbers, as the native side describes and stores them. Binaries differ only for
  # sub-byte integers, which Nx packs and the native side gives a byte each.

  alias ExCubecl.Type
  alias Nx.Tensor, as: T

  @typedoc "The type of the stored elements, whether they pair up as complex numbers, and the shape."
  @type tensor_type :: {atom(), boolean(), [non_neg_integer()]}

  @doc "Whether it is a float type of under 32 bits."
  defguard is_narrow_float(type) when elem(type, 0) not in [:s, :u] and elem(type, 1) < 32

  @doc "The shape with the vectorized axes in front."
  @spec shape(T.t(struct())) :: tuple()
  def shape(%T{vectorized_axes: [], shape: shape}), do: shape
  def shape(tensor), do: Nx.devectorize(tensor, keep_names: false).shape

  @spec tensor_type(T.t(struct()) | {Nx.Type.t(), tuple()}) :: tensor_type()
  def tensor_type(%T{type: type} = tensor), do: tensor_type({type, shape(tensor)})

  def tensor_type({type, shape}),
    do: {Type.stored(type), Type.complex?(type), Tuple.to_list(shape)}

  @doc "Unlike `Nx.template/2`, it allows an empty shape, which a function can take and give."
  @spec template(ExCubecl.Program.tensor_type()) :: T.t(struct())
  def template(%{dtype: dtype, complex: complex?, shape: shape}) do
    %T{
      type: Type.from_stored(dtype, complex?),
      shape: List.to_tuple(shape),
      names: Enum.map(shape, fn _size -> nil end),
      data: %Nx.TemplateBackend{}
    }
  end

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

  @doc """
  What is left of a number once it is a constant of `type`.

  Nx truncates to bf16 and f8, where a cast rounds, and its own code relies on that: `Nx.Random`
  keeps a bound just inside -1.
  """
  @spec as_constant(value, Nx.Type.t()) :: value when value: number() | Complex.t() | atom()
  def as_constant(number, type) when is_number(number) and is_narrow_float(type),
    do: number |> Nx.tensor(type: type, backend: Nx.BinaryBackend) |> Nx.to_number()

  def as_constant(number, _type), do: number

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
