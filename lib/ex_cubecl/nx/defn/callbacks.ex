defmodule ExCubecl.Defn.Callbacks do
  @moduledoc false
  # Runs the Elixir functions that a program pauses for, in the process that called it.

  alias ExCubecl.{Backend, Device, Program, Storage}
  alias Nx.Defn.Composite

  @typedoc "Each starts with the template of the container that its function gets."
  @type callback ::
          {:show, Nx.Container.t(), name :: atom() | nil, default :: function() | nil}
          | {:call, Nx.Container.t(), function(), opts :: term(), output :: Nx.Container.t()}

  @doc "Binds the callbacks of a trace to the `:hooks` of one call."
  @spec bind(tuple(), map(), Device.t()) :: Program.callback()
  def bind({}, _hooks, _device), do: nil

  def bind(callbacks, hooks, device) do
    fn id, storages ->
      callback = elem(callbacks, id)
      run(callback, Backend.fill(elem(callback, 1), located(storages, device), device), hooks)
    end
  end

  # A GPU's run reads small inputs back, so that looking at them waits for nothing.
  defp located(storages, :cpu), do: storages

  defp located(storages, _gpu),
    do: for(storage <- storages, do: %Backend{ref: storage, device: Storage.device(storage)})

  defp run({:show, _template, name, default}, data, hooks) do
    fun = (name && hooks[name]) || default
    if fun, do: fun.(data)
    []
  end

  defp run({:call, _template, fun, opts, output}, data, _hooks) do
    result = fun.(data, opts)

    unless Nx.compatible?(output, result) do
      raise "expected the runtime_call function to match the given output template " <>
              "#{inspect(output)}, got: #{inspect(result)}"
    end

    for leaf <- Composite.flatten_list([result]),
        do: leaf |> Nx.to_tensor() |> Backend.decoded() |> Backend.argument()
  end
end
