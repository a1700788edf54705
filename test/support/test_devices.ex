defmodule ExCubecl.TestDevices do
  @moduledoc false

  @doc "The CPU, and the best GPU if there is one."
  @spec all() :: [ExCubecl.Device.t(), ...]
  def all, do: Enum.take(ExCubecl.Device.all(), 2)

  @doc "With no GPU, says that its tests in `folder` are left out, or raises if `CI` is set."
  @spec report_missing_gpu(String.t()) :: :ok
  def report_missing_gpu(folder) do
    cond do
      all() != [:cpu] ->
        :ok

      System.get_env("CI", "") == "" ->
        IO.puts("Left out: the GPU tests in #{folder}, because there is no GPU adapter.")

      true ->
        raise "there is no GPU adapter, and CI is set, so the GPU tests may not be left out"
    end
  end
end
