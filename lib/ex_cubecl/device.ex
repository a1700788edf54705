defmodule ExCubecl.Device do
  @moduledoc """
  Where tensors live and programs run.

  The `:device` option is `:cpu`, `:gpu` or `{:gpu, index}`, and defaults to
  `config :ex_cubecl, device: ...`, or else `:cpu`. `:gpu` is the best adapter, and a software one
  only if there is no other. No GPU driver is touched until a GPU is asked for.
  """

  require Logger

  alias ExCubecl.Native

  @type t :: :cpu | {:gpu, non_neg_integer()}

  @type info :: %{
          device: t(),
          backend: String.t(),
          name: String.t(),
          version: String.t(),
          gpu: boolean(),
          software: boolean(),
          threads: pos_integer() | nil,
          mobile_ffi: boolean()
        }

  @doc """
  The device that the options name. Raises if there is no such device.

      iex> ExCubecl.Device.resolve(device: :cpu)
      :cpu
  """
  @spec resolve(keyword()) :: t()
  def resolve(opts) do
    case requested(opts) do
      :cpu ->
        :cpu

      :gpu ->
        remember(:gpu, &best_gpu/0)

      {:gpu, index} = device when is_integer(index) and index >= 0 ->
        remember(device, fn -> info(device).device end)

      other ->
        raise ArgumentError,
              "expected :device to be :cpu, :gpu or {:gpu, index}, got: #{inspect(other)}"
    end
  end

  @doc "The CPU, then each GPU."
  @spec all() :: [t(), ...]
  def all, do: [:cpu | for(index <- 0..(Native.gpu_count() - 1)//1, do: {:gpu, index})]

  @doc "The devices that a partitioned serving spreads over: every GPU for `:gpu`, or else the one named."
  @spec partitions(keyword()) :: [t(), ...]
  def partitions(opts) do
    device = resolve(opts)
    if requested(opts) == :gpu, do: tl(all()), else: [device]
  end

  @doc "Describes a device. `:backend` is the instruction set of a CPU, or the API of a GPU."
  @spec info(t()) :: info()
  def info(device), do: Native.device_info(device)

  defp requested(opts), do: opts[:device] || Application.get_env(:ex_cubecl, :device, :cpu)

  defp best_gpu do
    %{device: device, name: name, software: software?} = info(Native.best_gpu())

    if software? do
      Logger.notice("ExCubecl found no hardware GPU, and uses the slow software adapter #{name}")
    end

    device
  end

  # Adapters are listed once per VM, so an answer stays right. The lock makes one notice of many.
  defp remember(request, find) do
    key = {__MODULE__, request}

    with nil <- :persistent_term.get(key, nil) do
      :global.trans({key, self()}, fn -> find_once(key, find) end, [node()])
    end
  end

  defp find_once(key, find) do
    with nil <- :persistent_term.get(key, nil), do: tap(find.(), &:persistent_term.put(key, &1))
  end
end
