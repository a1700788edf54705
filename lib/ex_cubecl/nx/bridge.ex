defmodule ExCubecl.Bridge do
  @moduledoc false
  # Between buffers and tensors. They share memory, which is safe because a kernel replaces a
  # buffer's contents instead of writing them.

  import ExCubecl.Outcome

  alias ExCubecl.{Backend, Buffer, Pressure, Storage}

  @spec to_tensor(Buffer.t()) :: ExCubecl.outcome(Nx.Tensor.t(struct()))
  def to_tensor(buffer), do: of(fn -> {:ok, to_tensor!(buffer)} end)

  @spec from_tensor(Nx.Tensor.t()) :: ExCubecl.outcome(Buffer.t())
  def from_tensor(tensor), do: of(fn -> {:ok, from_tensor!(tensor)} end)

  @spec to_tensor!(Buffer.t()) :: Nx.Tensor.t(struct())
  def to_tensor!(buffer) do
    %{shape: shape, type: type, size: size, device: device} = Buffer.info!(buffer)
    # Once the buffer moves on, only the tensor holds these contents.
    Pressure.expect(size)
    data = %Backend{ref: Buffer.contents!(buffer), device: device}
    names = List.duplicate(nil, length(shape))
    %Nx.Tensor{data: data, type: type, shape: List.to_tuple(shape), names: names}
  end

  @doc "Vectorized axes become leading ones."
  @spec from_tensor!(Nx.Tensor.t()) :: Buffer.t()
  def from_tensor!(%Nx.Tensor{data: %Backend{}} = tensor) do
    %{data: %{ref: ref}, shape: shape, type: type} = Backend.decoded(Nx.devectorize(tensor))
    ref |> Storage.share() |> Buffer.wrap(Tuple.to_list(shape), type)
  end

  def from_tensor!(%Nx.Tensor{} = tensor),
    do: tensor |> Nx.backend_copy(Backend) |> from_tensor!()

  def from_tensor!(other), do: expected!("a tensor", other)
end
