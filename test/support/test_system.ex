defmodule ExCubecl.TestSystem do
  @moduledoc false

  @doc """
  The tags of the tests that this system cannot run. Those tagged `:linux` cap a VM's memory, and
  those tagged `:unix` call a shell, `ps` or `cc`.
  """
  @spec excluded_tags() :: [atom()]
  def excluded_tags do
    case :os.type() do
      {:unix, :linux} -> []
      {:unix, _other} -> [:linux]
      {:win32, _} -> [:linux, :unix]
    end
  end
end
