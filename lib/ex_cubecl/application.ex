defmodule ExCubecl.Application do
  @moduledoc false

  use Application

  alias ExCubecl.Native
  alias ExCubecl.Profile.Recorder

  @impl true
  def start(_type, _args) do
    if ExCubecl.available?(), do: configure()
    children = [Recorder.registry() | children()]
    Supervisor.start_link(children, strategy: :one_for_one, name: ExCubecl.Supervisor)
  end

  if Code.ensure_loaded?(Nx) do
    defp children, do: [ExCubecl.Defn.Recompiles | ExCubecl.Cache.children()]
  else
    defp children, do: []
  end

  defp configure do
    apply_setting(:threads, 1..1024, &Native.set_threads/1)
    apply_setting(:memory_limit, 1..(2 ** 62), &Native.set_memory_limit/1)
  end

  defp apply_setting(key, range, set) do
    value = Application.get_env(:ex_cubecl, key)

    unless is_nil(value) or value in range do
      raise ArgumentError,
            "expected `config :ex_cubecl, #{key}:` to be in #{inspect(range)}, got: #{inspect(value)}"
    end

    if value, do: set.(value)
  end
end
