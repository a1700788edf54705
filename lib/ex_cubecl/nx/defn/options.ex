defmodule ExCubecl.Defn.Options do
  @moduledoc false
  # The compiler's options, checked. They are read on every call, so in one pass.

  import ExCubecl.Outcome, only: [expected!: 2]

  alias ExCubecl.{Device, Program}

  defstruct device: nil,
            optimize: true,
            precision: :exact,
            hooks: %{},
            cache: true,
            debug: false,
            lazy: false

  @typedoc "With no `:device`, the arguments choose one."
  @type t :: %__MODULE__{
          device: Device.t() | nil,
          optimize: boolean(),
          precision: Program.precision(),
          hooks: map(),
          cache: boolean(),
          debug: boolean(),
          lazy: boolean()
        }

  @type settings :: {Device.t() | nil, boolean(), Program.precision(), hook_names :: [atom()]}

  @spec read(keyword()) :: t()
  def read(opts), do: read(opts, %__MODULE__{device: Device.chosen(opts)})

  @doc "Those that a program depends on."
  @spec settings(t()) :: settings()
  def settings(%{device: device, optimize: optimize?, precision: precision, hooks: hooks}),
    do: {device, optimize?, precision, Map.keys(hooks)}

  # The first of a name counts, so it is put last.
  defp read([option | opts], options), do: put(option, read(opts, options))
  defp read([], options), do: options

  defp put({:hooks, hooks}, options), do: %{options | hooks: hooks}

  defp put({:precision, _value} = option, options),
    do: %{options | precision: Program.precision([option])}

  defp put({:lazy_transfers, value}, options) do
    unless value in [:always, :never, :opt_in],
      do: expected!(":lazy_transfers to be :always or :never", value)

    %{options | lazy: value == :always}
  end

  # EXLA keeps a program in that file. Here only the cache in memory is worth having.
  defp put({:cache, path}, options) when is_binary(path), do: %{options | cache: true}

  defp put({name, value}, options) when name in [:optimize, :cache, :debug] do
    unless is_boolean(value), do: expected!("#{inspect(name)} to be a boolean", value)
    %{options | name => value}
  end

  defp put(_other, options), do: options
end
