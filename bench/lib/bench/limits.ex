defmodule Bench.Limits do
  @moduledoc "The machine's copy and read bandwidths and multiply-add peaks, measured by `limits.c`."

  alias Bench.{Measurement, Program}

  @source Path.expand("../../limits.c", __DIR__)

  @enforce_keys [:bytes_per_second, :peaks, :read_per_second]
  defstruct @enforce_keys

  @typedoc "`:peaks` has operations a second in `:f32`, and in `:bf16` and `:int8` where measured."
  @type t :: %__MODULE__{
          bytes_per_second: pos_integer(),
          peaks: keyword(pos_integer()),
          read_per_second: pos_integer()
        }

  @spec measure() :: t()
  def measure do
    executable = Path.join(Mix.Project.build_path(), "limits")
    x86? = List.starts_with?(:erlang.system_info(:system_architecture), ~c"x86_64")
    flags = ~w(-O2 -ffp-contract=fast -pthread) ++ if(x86?, do: ["-march=native"], else: [])
    {_output, 0} = System.cmd("cc", flags ++ [@source, "-o", executable])
    {output, 0} = System.cmd(executable, ["#{System.schedulers_online()}"])
    [bytes, read | peaks] = output |> String.split() |> Enum.map(&String.to_integer/1)
    peaks = for {_type, rate} = peak <- Enum.zip([:f32, :bf16, :int8], peaks), rate > 0, do: peak
    %__MODULE__{bytes_per_second: bytes, peaks: peaks, read_per_second: read}
  end

  @doc """
  The share that a program reached of the limit that binds it, and its name, or nil where none does.

  Each input and output counts once, so a program that fits a faster cache than the 16 MB
  copy does can pass 100%. A model's arithmetic and its streaming of weights take turns, so their
  shares are added, and the larger gives the name.
  """
  @spec share(t(), Measurement.t()) :: {float(), String.t()} | nil
  def share(limits, %Measurement{program: %Program{work: %{} = work}, ours: ours}) do
    type = if limits.peaks[work[:arithmetic]], do: work.arithmetic, else: :f32
    computing = Map.get(work, :flops, 0) / limits.peaks[type]
    reading = Map.get(work, :streamed, 0) / limits.read_per_second

    {(computing + reading) * 1.0e9 / ours.time,
     if(reading > computing, do: "read", else: "#{type} peak")}
  end

  def share(limits, %Measurement{program: program} = measurement) do
    if program.class in [:fused, :movement] or measurement.flops > 0 do
      seconds = measurement.ours.time / 1.0e9
      peak = limits.peaks[:f32] * if(hd(program.inputs).type == :f64, do: 0.5, else: 1)

      Enum.max([
        {measurement.bytes / seconds / limits.bytes_per_second, "copy"},
        {measurement.flops / seconds / peak, "peak"}
      ])
    end
  end
end
