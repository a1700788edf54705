defmodule Bench.Programs.Linalg do
  @moduledoc "Linear algebra and FFTs, beside NumPy (and SciPy, for the triangular solve)."

  import Bench.Input
  import Nx.Defn

  @spec programs() :: [Bench.Program.t()]
  def programs do
    entries = [
      cholesky: [positive_definite({512, 512}, :f64)],
      cholesky: [positive_definite({1000, 8, 8})],
      solve: [positive_definite({500, 500}), normal({500, 16})],
      triangular_solve: [positive_definite({512, 512}, :f64), normal({512, 64}, :f64)],
      invert: [positive_definite({255, 255}, :f64)],
      determinant: [positive_definite({64, 64}, :f64)],
      qr: [normal({512, 128})],
      eigh: [positive_definite({200, 200}, :f64)],
      svd: [normal({256, 64})],
      fft: [normal({262_144}, :f64)],
      fft: [normal({3000, 400})],
      fft2: [normal({256, 256})]
    ]

    for program <- Bench.Program.jitted(:linalg, __MODULE__, entries),
        do: %{program | peers: [{"NumPy", {"linalg.#{program.name}", []}}]}
  end

  defn cholesky(a), do: Nx.LinAlg.cholesky(a)
  defn solve(a, b), do: Nx.LinAlg.solve(a, b)
  defn triangular_solve(a, b), do: Nx.LinAlg.triangular_solve(a, b)
  defn invert(a), do: Nx.LinAlg.invert(a)
  defn determinant(a), do: Nx.LinAlg.determinant(a)
  defn qr(a), do: Nx.LinAlg.qr(a)
  defn eigh(a), do: Nx.LinAlg.eigh(a)
  defn svd(a), do: Nx.LinAlg.svd(a, full_matrices?: false)
  defn fft(x), do: Nx.fft(x)
  defn fft2(x), do: Nx.fft2(x)
end
