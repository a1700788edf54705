defmodule Bench.Programs.Simulation do
  @moduledoc "Small physical and numerical simulations."

  import Bench.Input
  import Nx.Defn

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      fused: [gravity: [normal({700, 3}, :f64)]],
      loops: [
        mandelbrot: [normal({200, 300}, :f64, 0.7), normal({200, 300}, :f64, 0.7)],
        life: [integers({256, 256}, 0..1, :u8)],
        oscillator: [normal({3}, :f64)],
        power_iteration: [positive_definite({48, 48})]
      ],
      dense: [rotate_points: [normal({20_000, 3, 3}), normal({20_000, 3})]]
    )
  end

  defn gravity(positions) do
    offsets = Nx.new_axis(positions, 0) - Nx.new_axis(positions, 1)
    inverse = Nx.rsqrt(Nx.sum(offsets ** 2, axes: [2], keep_axes: true) + 0.125)
    Nx.sum(offsets * inverse ** 3, axes: [1])
  end

  defn mandelbrot(re, im) do
    {counts, _x, _y, _re, _im} =
      while {counts = Nx.broadcast(0, re), x = re, y = im, re, im}, _step <- 1..30 do
        inside = x * x + y * y < 4
        next_x = Nx.select(inside, x * x - y * y + re, x)
        {counts + inside, next_x, Nx.select(inside, 2 * x * y + im, y), re, im}
      end

    counts
  end

  defn life(board) do
    while board, _step <- 1..50 do
      around = Nx.window_sum(board, {3, 3}, padding: :same) - board
      around == 3 or (board == 1 and around == 2)
    end
  end

  # A driven Van der Pol oscillator, by the classical Runge-Kutta method.
  defn oscillator(start) do
    while state = start, _step <- 1..2000 do
      a = slope(state)
      b = slope(state + a / 512)
      c = slope(state + b / 512)
      state + (a + 2 * b + 2 * c + slope(state + c / 256)) / 1536
    end
  end

  defnp slope(state) do
    {x, v, drive} = {state[0], state[1], state[2]}
    Nx.stack([v, (1 - x * x) * v - x + drive, -drive])
  end

  defn power_iteration(matrix) do
    {vector, _matrix} =
      while {vector = matrix[0], matrix}, _step <- 1..500 do
        next = Nx.dot(matrix, vector)
        {next * Nx.rsqrt(Nx.sum(next ** 2)), matrix}
      end

    vector
  end

  defn rotate_points(rotations, points), do: Nx.dot(rotations, [2], [0], points, [1], [0])
end
