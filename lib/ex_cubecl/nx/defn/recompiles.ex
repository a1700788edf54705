defmodule ExCubecl.Defn.Recompiles do
  @moduledoc false
  # Remembers each function's last compile, to say what differs in the next, and to warn once of a
  # function that keeps compiling. When it holds too much, it forgets the older half.

  use Agent

  require Logger

  alias ExCubecl.Defn.{Changes, Closure}

  # More than the few shapes that a serving pads its inputs to.
  @warn_at 10

  @max_entries 1024
  @max_bytes 4 * 1024 * 1024

  @spec start_link(term()) :: Agent.on_start()
  def start_link(_options),
    do: Agent.start_link(fn -> %{functions: %{}, bytes: 0, clock: 0} end, name: __MODULE__)

  @doc """
  Notes a compile, and gives what differs from the function's last. One that was `:asked` for never
  counts towards the warning.
  """
  @spec note(function(), Changes.call(), :asked | :implied) :: [String.t()]
  def note(closure, call, how) do
    {code, outline} = {Closure.code(closure), :erlang.term_to_binary(call)}
    variant = if how == :implied and not Closure.eager?(closure), do: :erlang.phash2(outline)
    {last, warn?} = update(&swap(&1, code, outline, variant))
    changes = if last, do: Changes.between(:erlang.binary_to_term(last), call), else: []
    if warn?, do: warn(closure, changes)
    changes
  end

  @spec info() :: %{entries: non_neg_integer(), bytes: non_neg_integer()}
  def info, do: Agent.get(__MODULE__, &%{entries: map_size(&1.functions), bytes: &1.bytes})

  defp update(fun) do
    Agent.get_and_update(__MODULE__, fun, :infinity)
  catch
    # The application has not started, as while a project that calls `defn` compiles.
    :exit, _reason -> {nil, false}
  end

  defp swap(state, code, outline, variant) do
    old = Map.get(state.functions, code, %{outline: nil, variants: [], bytes: 0})
    counts? = variant != nil and variant not in old.variants and length(old.variants) < @warn_at
    variants = if counts?, do: [variant | old.variants], else: old.variants
    bytes = byte_size(outline) + :erlang.external_size(code)
    entry = %{outline: outline, variants: variants, bytes: bytes, time: state.clock}

    state = %{
      functions: Map.put(state.functions, code, entry),
      bytes: state.bytes + bytes - old.bytes,
      clock: state.clock + 1
    }

    {{old.outline, counts? and length(variants) == @warn_at}, bounded(state)}
  end

  defp bounded(%{functions: functions, bytes: bytes} = state)
       when map_size(functions) == 1 or
              (map_size(functions) <= @max_entries and bytes <= @max_bytes),
       do: state

  defp bounded(%{functions: functions} = state) do
    newest = Enum.sort_by(functions, fn {_code, entry} -> -entry.time end)
    kept = Enum.take(newest, div(map_size(functions), 2))
    bytes = Enum.sum(for {_code, entry} <- kept, do: entry.bytes)
    bounded(%{state | functions: Map.new(kept), bytes: bytes})
  end

  defp warn(closure, changes) do
    if Application.get_env(:ex_cubecl, :recompile_warning, true) do
      Logger.warning(
        "ExCubecl has compiled #{Closure.name(closure)} #{@warn_at} times. This time, " <>
          "#{Enum.join(changes, "; ")}. Each new shape, type, captured value or option is compiled " <>
          "again, so pad inputs to a few shapes, and pass values that change as tensor arguments. " <>
          "This is logged once for each function"
      )
    end
  end
end
