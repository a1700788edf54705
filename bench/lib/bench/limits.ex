defmodule Bench.Limits do
  @moduledoc "The machine's copy and read bandwidths and multiply-add peak, measured by `limits.c`."

  alias Bench.Measurement

  @source Path.expand("../../limits.c", __DIR__)

  @enforce_keys [:bytes_per_second, :flops_per_second, :read_per_second]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          bytes_per_second: pos_integer(),
          flops_per_second: pos_integer(),
          read_per_second: pos_integer()
        }

  @spec measure() :: t()
  def measure do
    executable = Path.join(Mix.Project.build_path(), "limits")
    x86? = List.starts_with?(:erlang.system_info(:system_architecture), ~c"x86_64")
    flags = ~w(-O2 -ffp-contract=fast -pthread) ++ if(x86?, do: ["-march=native"], else: [])
    {_output, 0} = System.cmd("cc", flags ++ [@source, "-o", executable])
    {output, 0} = System.cmd(executable, ["#{System.schedulers_online()}"])
    [bytes, flops, read] = output |> String.split() |> Enum.map(&String.to_integer/1)
    %__MODULE__{bytes_per_second: bytes, flops_per_second: flops, read_per_second: read}
  end

  @doc """
  The share that a program reached of the limit that binds it, or nil where neither does.

  Each input and output counts once, so a program that fits a faster cache than the 16 MB
  copy does can pass 100%.
  """
  @spec share(t(), Measurement.t()) :: {float(), :copy | :peak} | nil
  def share(limits, %Measurement{program: program} = measurement) do
    if program.class in [:fused, :movement] or measurement.flops > 0 do
      seconds = measurement.time / 1.0e9
      peak = limits.flops_per_second * if(hd(program.inputs).type == :f64, do: 0.5, else: 1)

      Enum.max([
        {measurement.bytes / seconds / limits.bytes_per_second, :copy},
        {measurement.flops / seconds / peak, :peak}
      ])
    end
  end
end
