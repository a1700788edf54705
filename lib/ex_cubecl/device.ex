defmodule ExCubecl.Device do
  @moduledoc """
  Where tensors live and programs run.

  The `:device` option is `:cpu`, `:gpu` or `{:gpu, index}`. `:gpu` is the best adapter, and a software
  one only if there is no other. No GPU driver is touched until a GPU is asked for.

  The first of these that applies chooses the device:

    1. The option `:device`.
    2. EXLA's option `:client`, where `:host` is the CPU, and `:cuda` or `:rocm` is `:gpu`.
    3. `config :ex_cubecl, device: ...`.
    4. The GPU of a function's arguments, if any that it reads is on one.
    5. The CPU.

  Where that gives `:gpu`, EXLA's option `:device_id` is the GPU's index.
  """

  require Logger

  alias ExCubecl.{Native, OptionNames, Outcome}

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
  The device that the options or the configuration name, or else the CPU. Raises if there is no such device.

      iex> ExCubecl.Device.resolve(device: :cpu)
      :cpu
  """
  @spec resolve(keyword()) :: t()
  def resolve(opts), do: chosen(opts) || :cpu

  @doc "As `resolve/1`, but `nil` if they name none."
  @spec chosen(keyword()) :: t() | nil
  def chosen(opts) do
    OptionNames.check!(opts)

    case requested(opts) do
      device when device in [nil, :cpu] ->
        device

      :gpu ->
        remember(:gpu, &best_gpu/0)

      {:gpu, index} = device when is_integer(index) and index >= 0 ->
        remember(device, fn -> open(device) end)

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

  defp requested(opts) do
    device =
      Keyword.get(opts, :device) || of_client(Keyword.get(opts, :client)) ||
        Application.get_env(:ex_cubecl, :device)

    if device == :gpu, do: gpu(Keyword.get(opts, :device_id)), else: device
  end

  defp of_client(nil), do: nil
  defp of_client(:host), do: :cpu
  defp of_client(client) when client in [:cuda, :rocm], do: :gpu

  defp of_client(other),
    do: Outcome.expected!(":client to be :host, :cuda or :rocm, or :device in its place", other)

  defp gpu(nil), do: :gpu
  defp gpu(index) when is_integer(index) and index >= 0, do: {:gpu, index}
  defp gpu(other), do: Outcome.expected!(":device_id to be a GPU's index", other)

  defp best_gpu do
    %{device: device, name: name, software: software?} = info(Native.best_gpu())

    if software? do
      Logger.notice("ExCubecl found no hardware GPU, and uses the slow software adapter #{name}")
    end

    resolve(device: device)
  end

  defp open({:gpu, index} = device) do
    with [_ | _] = failed <- Native.device_open(device) do
      Logger.notice(
        "GPU #{index}, #{info(device).name}, failed ExCubecl's self-check of these features, " <>
          "which are left unused: #{Enum.join(failed, ", ")}"
      )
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
