defmodule ExCubecl.Application do
  @moduledoc false

  use Application

  @impl true
  def start(_type, _args) do
    if ExCubecl.available?(), do: configure_threads(Application.get_env(:ex_cubecl, :threads))
    Supervisor.start_link(children(), strategy: :one_for_one, name: ExCubecl.Supervisor)
  end

  if Code.ensure_loaded?(Nx) do
    defp children, do: ExCubecl.Cache.children()
  else
    defp children, do: []
  end

  defp configure_threads(nil), do: :ok
  defp configure_threads(count) when count in 1..1024, do: ExCubecl.Native.set_threads(count)

  defp configure_threads(other) do
    raise ArgumentError,
          "expected `config :ex_cubecl, threads:` to be from 1 to 1024, got: #{inspect(other)}"
  end
end
