defmodule Bench.Programs.Simulation do
  @moduledoc "Small physical and numerical simulations."

  import Bench.Input
  import Nx.Defn

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Bench.Program.by_class(__MODULE__,
      fused: [gravity: [normal({700, 3}, :f64)]],
      loops: [
        sinkhorn: [uniform({200, 200}, 0.1, 1)],
        orbits: [normal({2000, 2}, :f64), normal({2000, 2}, :f64)],
        shortest_paths: [uniform({100, 100}, 1, 10)],
        page_rank: [integers({20_000}, 0..1999), integers({20_000}, 0..1999)],
        kalman: [normal({300, 4}, :f64), normal({4, 4}, :f64, 0.25)],
        reaction: [uniform({128, 128}, 0, 1)],
        conjugate_gradient: [positive_definite({300, 300}, :f64), normal({300}, :f64)],
        series: [uniform({1}, 0.5, 1)],
        pendulums: [normal({5000}), normal({5000})],
        viterbi: [normal({400, 32}), normal({32, 32})],
        wave: [normal({2000})],
        newton: [uniform({1000}, 1, 100)],
        mandelbrot: [normal({200, 300}, :f64, 0.7), normal({200, 300}, :f64, 0.7)],
        life: [integers({256, 256}, 0..1, :u8)],
        oscillator: [normal({3}, :f64)],
        power_iteration: [positive_definite({48, 48})]
      ],
      random: [
        random_walk: [key()],
        dice: [key()],
        monte_carlo: [key()]
      ],
      dense: [
        compose_poses: [normal({10_000, 4, 4}), normal({10_000, 4, 4})],
        rotate_points: [normal({20_000, 3, 3}), normal({20_000, 3})]
      ]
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

  defn viterbi(emissions, transitions) do
    {scores, _transitions} =
      while {scores = emissions[0], transitions}, emission <- emissions do
        {Nx.reduce_max(Nx.new_axis(scores, 1) + transitions, axes: [0]) + emission, transitions}
      end

    scores
  end

  # On a ring.
  defn wave(start) do
    {height, _before} =
      while {height = start, before = start}, _step <- 1..500 do
        left = Nx.concatenate([height[-1..-1//1], height[0..-2//1]])
        right = Nx.concatenate([height[1..-1//1], height[0..0]])
        {1.5 * height - before + 0.25 * (left + right), height}
      end

    height
  end

  defn monte_carlo(key) do
    {points, _key} = Nx.Random.uniform(key, shape: {500_000, 2})
    Nx.sum(Nx.sum(points ** 2, axes: [1]) < 1) / 125_000
  end

  # Solves x e^x = y.
  defn newton(y) do
    {x, _y} =
      while {x = Nx.log1p(y), y}, Nx.reduce_max(Nx.abs(x * Nx.exp(x) / y - 1)) > 1.0e-5 do
        {x - (x - y * Nx.exp(-x)) / (x + 1), y}
      end

    x
  end

  defn compose_poses(a, b), do: Nx.dot(a, [2], [0], b, [1], [0])

  defn random_walk(key) do
    {positions, _key} =
      while {positions = Nx.broadcast(0.0, {512}), key}, _step <- 1..200 do
        {steps, key} = Nx.Random.normal(key, shape: {512})
        {positions + steps, key}
      end

    positions
  end

  defn dice(key), do: key |> Nx.Random.uniform(0, 6, shape: {300_000}) |> elem(0) |> Nx.floor()

  defn conjugate_gradient(a, b) do
    {x, _residual, _direction, _a} =
      while {x = 0 * b, residual = b, direction = b, a}, _step <- 1..20 do
        {image, size} = {Nx.dot(a, direction), Nx.dot(residual, residual)}
        length = size / Nx.dot(direction, image)
        residual = residual - length * image

        {x + length * direction, residual,
         residual + Nx.dot(residual, residual) / size * direction, a}
      end

    x
  end

  defn series(x) do
    {total, _x} =
      while {total = 0 * x, x}, k <- 1..50_000 do
        {total + x / (k * x + 1) ** 2, x}
      end

    total
  end

  defn pendulums(angle, speed) do
    while {angle, speed}, _step <- 1..100 do
      speed = speed - Nx.sin(angle) / 128
      {angle + speed / 128, speed}
    end
  end

  defn page_rank(sources, targets) do
    {ranks, _sources, _targets} =
      while {ranks = Nx.broadcast(1.0, {2000}), sources, targets}, _step <- 1..30 do
        shares = Nx.take(ranks, sources) / 16

        {Nx.indexed_add(Nx.broadcast(0.25, ranks), Nx.new_axis(targets, 1), shares), sources,
         targets}
      end

    ranks
  end

  # Each step observes the first coordinate.
  defn kalman(observations, model) do
    {mean, spread, _model} =
      while {mean = observations[0], spread = Nx.eye(4, type: :f64), model},
            seen <- observations do
        mean = Nx.dot(model, mean)
        spread = Nx.dot(Nx.dot(model, spread), [1], model, [1]) + Nx.eye(4)
        gain = spread[0] / (spread[0][0] + 1)
        {mean + gain * (seen[0] - mean[0]), spread - Nx.outer(gain, spread[0]), model}
      end

    {mean, spread}
  end

  defn reaction(u) do
    while u, _step <- 1..100 do
      padded = Nx.pad(u, 0, [{1, 1, 0}, {1, 1, 0}])
      vertical = padded[[0..-3//1, 1..-2//1]] + padded[[2..-1//1, 1..-2//1]]
      around = vertical + padded[[1..-2//1, 0..-3//1]] + padded[[1..-2//1, 2..-1//1]]
      u + (around - 4 * u + u * (1 - u)) / 8
    end
  end

  defn sinkhorn(plan) do
    while plan, _step <- 1..30 do
      plan = plan / Nx.sum(plan, axes: [1], keep_axes: true)
      plan / Nx.sum(plan, axes: [0])
    end
  end

  defn orbits(position, velocity) do
    while {position, velocity}, _step <- 1..100 do
      pull = Nx.rsqrt(Nx.sum(position ** 2, axes: [1], keep_axes: true) + 1) ** 3
      velocity = velocity - position * pull / 64
      {position + velocity / 64, velocity}
    end
  end

  defn shortest_paths(lengths) do
    while lengths, via <- 0..99 do
      Nx.min(lengths, Nx.new_axis(lengths[[.., via]], 1) + lengths[via])
    end
  end
end
