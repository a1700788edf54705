defmodule ExCubecl.Defn.Recompiles do
  @moduledoc false
  # Remembers each function's last compile, to say what differs in the next, and to warn once of a
  # function that keeps compiling. When it holds too much, it forgets the older half.

  use Agent

  require Logger

  alias ExCubecl.Defn.{Changes, Closure}

  # More than the few shapes that a serving pads its inputs to.
  @warn_at 10

  # Enough to count the compiles of several models that take turns.
  @max_variants 64

  # Their `defn` functions are used as eager ops are, on whatever shape comes.
  @libraries ~w(Nx NxImage NxSignal Axon Polaris Bumblebee Scholar)

  # One closure of theirs stands for any model, so what it captures makes it another function.
  @model_builders ~w(Axon Bumblebee)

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
    variant = if how == :implied, do: variant(Closure.origin(closure), call)
    {last, warn?} = update(&swap(&1, code, outline, variant))
    changes = if last, do: Changes.between(:erlang.binary_to_term(last), call), else: []
    if warn?, do: warn(closure, changes)
    changes
  end

  @spec info() :: %{entries: non_neg_integer(), bytes: non_neg_integer()}
  def info, do: Agent.get(__MODULE__, &%{entries: map_size(&1.functions), bytes: &1.bytes})

  # Whose count a compile adds to, and what tells it from the others there.
  defp variant({module, defn?}, call) do
    library = module |> inspect() |> String.split(".") |> hd()

    cond do
      module in [ExCubecl.Backend, ExCubecl.Quantizer] -> nil
      defn? and library in @libraries -> nil
      library in @model_builders -> {call.closure, :erlang.phash2(call)}
      true -> {:all, :erlang.phash2(call)}
    end
  end

  defp update(fun) do
    Agent.get_and_update(__MODULE__, fun, :infinity)
  catch
    # The application has not started, as while a project that calls `defn` compiles.
    :exit, _reason -> {nil, false}
  end

  defp swap(state, code, outline, variant) do
    old = Map.get(state.functions, code, %{outline: nil, variants: [], bytes: 0})
    variants = count(old.variants, variant)
    bytes = byte_size(outline) + :erlang.external_size(code)
    entry = %{outline: outline, variants: variants, bytes: bytes, time: state.clock}

    state = %{
      functions: Map.put(state.functions, code, entry),
      bytes: state.bytes + bytes - old.bytes,
      clock: state.clock + 1
    }

    {{old.outline, variants == :warned and old.variants != :warned}, bounded(state)}
  end

  defp count(variants, variant) when variants == :warned or variant == nil, do: variants

  defp count(variants, {model, _hash} = variant) do
    variants = [variant | variants] |> Enum.uniq() |> Enum.take(@max_variants)
    if Enum.count(variants, &(elem(&1, 0) == model)) == @warn_at, do: :warned, else: variants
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
