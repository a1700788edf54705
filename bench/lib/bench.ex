defmodule Bench do
  @moduledoc """
  Times ExCubecl beside its peers: `make bench`, or `make bench ONLY="fused matmul"`.
  `EAGER=1` runs both sides op by op, and `LARGE=1` gives the libraries ten times the data.

  To add a program, give it an entry in a module under `Bench.Programs`. XLA's side is made from
  its recorded graph.
  """

  alias Bench.{Chart, Limits, Measurement, Peer, Program, Report}

  @modules Enum.map(
             ~w(Fused Movement Loops Dense Layers Analysis Simulation Sequences Learning Signals) ++
               ~w(Linalg Buffers Calls Compiling Models Chat Training Scholar Media Scaling),
             &Module.concat(Bench.Programs, &1)
           )

  @doc """
  Runs the programs whose class is one of `filters` or whose name contains one, and writes
  the tables to `path` and a chart beside it. Exits with an error if a program failed or disagreed with its peer.
  """
  @spec main([String.t()]) :: :ok
  def main([path | filters]) do
    Nx.global_default_backend(ExCubecl.Backend)
    programs = select(filters)
    # Before the peer starts, which takes a core for a while.
    limits = Limits.measure()
    {:ok, _pid} = Peer.start_link()
    header = Report.header(limits, Peer.versions())
    IO.write(header)

    results = Enum.map(programs, &run(&1, limits))
    summary = Report.summary(results, limits)
    IO.write(summary)
    File.write!(path, [header, Enum.map(results, &Report.rows(&1, limits)), summary])
    File.write!(Path.rootname(path) <> ".svg", Chart.svg(results))
    IO.puts("\nThese tables are also in #{path}, with a chart beside them")

    if Enum.any?(results, & &1.failure), do: exit({:shutdown, 1}), else: :ok
  end

  @doc "Every program whose packages are installed."
  @spec programs() :: [Program.t()]
  def programs,
    do: for(module <- @modules, Code.ensure_loaded?(module), p <- module.programs(), do: p)

  @doc "The programs whose class is one of `filters` or whose name contains one."
  @spec select([String.t()]) :: [Program.t()]
  def select(filters) do
    all = programs()

    case Enum.filter(all, &Program.matches?(&1, filters)) do
      [] -> Mix.raise("No program matches. The classes are #{classes(all)}.")
      programs -> programs
    end
  end

  defp classes(programs), do: programs |> Enum.map(& &1.class) |> Enum.uniq() |> Enum.join(", ")

  # A process for each program, so that none inherits another's heap or tensors.
  defp run(program, limits) do
    result = fn -> Measurement.take(program) end |> Task.async() |> Task.await(:infinity)
    IO.write(Report.rows(result, limits))
    result
  end
end
