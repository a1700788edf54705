defmodule ExCubecl.Test.Hooks do
  @moduledoc "Side effects in `defn` that read the same on every version of Nx."

  import Nx.Defn

  alias Nx.Defn.Composite

  @doc "Sends `{name, data}` to the caller, with lists and numbers for tensors."
  deftransform report(data, name), do: named(data, name, &send(self(), {name, plain(&1)}))

  @doc "Calls the function that `:hooks` has for `name`, or else `default`."
  if Code.ensure_loaded?(Nx) and function_exported?(Nx, :io_call, 3) do
    deftransform named(data, name, default), do: Nx.io_call(data, name, default)
  else
    deftransform named(data, name, default) do
      if default,
        do: Nx.Defn.Kernel.hook(data, name, default),
        else: Nx.Defn.Kernel.hook(data, name)
    end
  end

  @doc "Takes every message out of the mailbox."
  @spec reports() :: [term()]
  def reports do
    receive do
      message -> [message | reports()]
    after
      0 -> []
    end
  end

  @doc "The container with lists and numbers for tensors."
  @spec plain(Nx.Container.t()) :: term()
  def plain(container) do
    Composite.traverse(container, fn tensor ->
      tensor = Nx.devectorize(tensor)
      if tensor.shape == {}, do: Nx.to_number(tensor), else: Nx.to_list(tensor)
    end)
  end
end
