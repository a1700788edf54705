for device <- ExCubecl.TestDevices.all() do
  defmodule Module.concat(ExCubecl.QuantizeTest, if(device == :cpu, do: Cpu, else: Gpu)) do
    # Every function sees the values that the blocks decode to.
    use ExUnit.Case, async: true

    import ExCubecl.Test.Values, only: [assert_close: 3]
    import Nx.Defn, only: [defnp: 2, grad: 2]

    @moduletag :capture_log
    @moduletag timeout: :timer.minutes(5)
    if device != :cpu, do: @moduletag(:gpu)

    @device device

    setup do
      Nx.default_backend({ExCubecl.Backend, device: @device})
      :ok
    end

    defp noise(shape, type \\ :f32) do
      counts = Nx.iota(shape, type: :f32)
      counts |> Nx.multiply(counts) |> Nx.remainder(1021) |> Nx.sin() |> Nx.as_type(type)
    end

    defp dense(tensor),
      do: tensor |> Nx.to_binary() |> Nx.from_binary(tensor.type) |> Nx.reshape(tensor.shape)

    defp jit(fun, args, opts \\ []), do: ExCubecl.jit_apply(fun, args, [device: @device] ++ opts)

    defp relative_error(found, exact) do
      [found, exact] = Enum.map([found, exact], &Nx.as_type(&1, :f32))
      norm = &Nx.to_number(Nx.sqrt(Nx.sum(Nx.pow(&1, 2))))
      norm.(Nx.subtract(found, exact)) / norm.(exact)
    end

    defnp slope(x, w), do: grad(x, &Nx.sum(Nx.tanh(Nx.dot(&1, w) / 8)))

    defnp recur(x, w) do
      {x, _w, _step} =
        while {x, w = Nx.transpose(w), step = 0}, step < 20 do
          x = if step < 10, do: Nx.dot(x, [1], w, [1]), else: x + Nx.take(w, step)
          {Nx.tanh(x / 16), w, step + 1}
        end

      x
    end

    test "a matrix of any size keeps its shape, type and names, and nearly its values" do
      for {bits, most} <- [{8, 0.005}, {4, 0.08}],
          {shape, type, axis} <- [{{64, 64}, :f32, 0}, {{97, 45}, :bf16, 0}, {{45, 130}, :f16, 1}] do
        original = Nx.rename(noise(shape, type), [:in, :out])
        quantized = ExCubecl.quantize(original, bits: bits, axis: axis)
        assert Nx.to_template(quantized) == Nx.to_template(original)
        assert quantized.data.device == @device
        error = relative_error(dense(quantized), Nx.rename(original, nil))
        assert error > 0 and error < most
      end
    end

    test "ops give what they give on the decoded values, eagerly and compiled" do
      ids = Nx.tensor([[3, -1], [44, 1000]])

      moving = [
        &Nx.add(&1, 1),
        &Nx.transpose/1,
        &Nx.transpose(Nx.reshape(&1, {50, 90})),
        &Nx.as_type(&1, :bf16),
        &Nx.as_type(Nx.as_type(&1, :f16), :f32),
        &Nx.as_type(Nx.as_type(&1, :bf16), :f16),
        & &1[[5..40, 7]],
        &Nx.take(&1, Nx.tensor(Nx.to_list(ids)), axis: 0),
        &Nx.take(&1, Nx.tensor(Nx.to_list(ids)), axis: 1),
        &Nx.put_slice(&1, [1, 1], &1[[0..1, 0..1]]),
        &Nx.argmax(&1, axis: 1),
        &Nx.sort/1
      ]

      for {bits, axis} <- [{4, 0}, {8, 1}], fun <- moving do
        w = ExCubecl.quantize(noise({100, 45}), bits: bits, axis: axis)
        expected = Nx.to_binary(fun.(dense(w)))
        assert Nx.to_binary(fun.(w)) == expected
        assert Nx.to_binary(jit(fun, [w])) == expected
      end
    end

    test "products are right along either axis, on either side, in loops and under grad" do
      products = [
        &Nx.dot(&1, &2),
        &Nx.dot(&1, [1], &2, [1]),
        &Nx.dot(&2, [0], &1, [1]),
        &Nx.dot(&1[0], &2)[[17..60]],
        &Nx.dot(&1, Nx.dot(&2, &2)),
        &recur/2,
        &slope/2
      ]

      for {bits, axis, type} <- [{4, 0, :f32}, {8, 1, :bf16}], fun <- products do
        [x, w] = [
          noise({5, 80}),
          ExCubecl.quantize(noise({80, 80}, type), bits: bits, axis: axis)
        ]

        expected = jit(fun, [x, dense(w)])
        assert relative_error(jit(fun, [x, w]), expected) < 1.0e-5
        assert relative_error(fun.(x, w), expected) < 1.0e-5
        assert relative_error(jit(fun, [x, w], optimize: false), expected) < 1.0e-5
        assert relative_error(jit(fun, [x, w], precision: :int8), expected) < 0.02
      end
    end

    test "a function compiled for templates takes dense and quantised tensors alike" do
      [x, w] = [noise({2, 64}), noise({64, 64})]
      dot = ExCubecl.compile(&Nx.dot/2, Enum.map([x, w], &Nx.to_template/1), device: @device)

      for w <- [w, ExCubecl.quantize(w, bits: 4), ExCubecl.quantize(w, bits: 8), w] do
        assert_close(dot.(x, w), Nx.dot(x, dense(w)), 1.0e-5)
      end
    end

    test "weights that a function hands back stay quantised" do
      w = ExCubecl.quantize(noise({64, 64}), bits: 4)
      {same, twice, again} = jit(&{&1, Nx.multiply(&1, 2), &1}, [w])
      assert Nx.to_binary(twice) == Nx.to_binary(Nx.multiply(w, 2))
      assert Nx.backend_deallocate(again) == :ok
      assert {same.data.quantized, Nx.to_binary(same)} == {w.data.quantized, Nx.to_binary(w)}
    end

    test "it prints, copies, serialises and becomes a buffer as its values" do
      w = ExCubecl.quantize(noise({200, 40}), bits: 8)
      assert inspect(w) == inspect(dense(w))
      assert Nx.to_binary(Nx.deserialize(Nx.serialize(w))) == Nx.to_binary(w)
      assert Nx.to_binary(Nx.backend_copy(w, Nx.BinaryBackend)) == Nx.to_binary(w)

      on_cpu = Nx.backend_copy(w, {ExCubecl.Backend, device: :cpu})
      assert {on_cpu.data.quantized, Nx.to_binary(on_cpu)} == {w.data.quantized, Nx.to_binary(w)}

      {:ok, buffer} = ExCubecl.from_tensor(w)
      assert ExCubecl.read(buffer) == {:ok, Nx.to_binary(w)}
      assert_raise ArgumentError, ~r/quantised tensor has no elements/, fn -> Nx.to_pointer(w) end
    end

    @tag :tmp_dir
    test "an exported file holds the blocks", %{tmp_dir: dir} do
      # Large enough that a GPU's shader is a small part of the file.
      [x, w] = [noise({3, 256}), ExCubecl.quantize(noise({256, 2048}), bits: 4)]
      {path, kind} = {Path.join(dir, "q.excubecl"), if(@device == :cpu, do: :cpu, else: :gpu)}
      opts = [devices: [kind], precision: :int8]
      assert ExCubecl.export(&Nx.dot/2, [Nx.to_template(x), w], path, opts) == :ok
      assert File.stat!(path).size < Nx.byte_size(w) / 5

      {:ok, program} = ExCubecl.load(path, device: @device)
      {:ok, [result]} = ExCubecl.run(program, [x])
      assert relative_error(result, jit(&Nx.dot/2, [x, w], precision: :int8)) < 1.0e-6
    end
  end
end

defmodule ExCubecl.QuantizeTest do
  # What is quantised, and the memory that it takes.
  use ExUnit.Case

  import ExCubecl.Watch
  import Nx.Defn, only: [defn: 2]

  defp matrix(shape \\ {64, 64}), do: Nx.sin(Nx.iota(shape, backend: ExCubecl.Backend))

  defp form(%Nx.Tensor{data: data}) do
    with {bits, _lines, _depth, last?, _dtype} <- Map.get(data, :quantized),
         do: {bits, if(last?, do: 1, else: 0)}
  end

  defn decode_steps(table, kernel, id) do
    while {table, kernel, id}, id != 0 do
      hidden = table |> Nx.take(id) |> Nx.dot(kernel)
      {table, kernel, Nx.argmax(Nx.dot(table, hidden))}
    end
    |> elem(2)
  end

  test "names choose the axis, and tables keep 8 bits" do
    params = %{
      "embedder.token_embedding" => %{"kernel" => matrix()},
      "blocks.0.ffn.output" => %{"kernel" => matrix(), "bias" => matrix({4096})},
      "model.layers.0.mlp.up_proj.weight" => matrix(),
      "model.embed_tokens.weight" => matrix(),
      "h.0.attn.c_attn.weight" => matrix(),
      other: {[matrix({16, 1000})], Nx.iota({64, 64}), "text", 1..2}
    }

    quantized = ExCubecl.quantize(params, bits: 4)
    assert form(quantized["embedder.token_embedding"]["kernel"]) == {8, 1}
    assert form(quantized["blocks.0.ffn.output"]["kernel"]) == {4, 0}
    assert form(quantized["blocks.0.ffn.output"]["bias"]) == nil
    assert form(quantized["model.layers.0.mlp.up_proj.weight"]) == {4, 1}
    assert form(quantized["model.embed_tokens.weight"]) == {8, 1}
    assert form(quantized["h.0.attn.c_attn.weight"]) == nil
    assert quantized.other == params.other
    assert ExCubecl.quantize(quantized, bits: 8) == quantized
  end

  test "what Bumblebee does to a PyTorch weight keeps it in blocks" do
    weight = ExCubecl.quantize(Nx.as_type(matrix({64, 128}), :bf16), bits: 4, axis: 1)
    assert form(weight |> Nx.transpose() |> Nx.as_type(:f32)) == {4, 0}
  end

  test "a matrix that blocks cannot hold stays as it is, and zeros and tiny values stay right" do
    for {value, type} <- [nan: :f32, neg_infinity: :bf16] ++ [{3.0e38, :f32}, {65_000, :f16}] do
      odd = Nx.put_slice(Nx.as_type(matrix(), type), [3, 3], Nx.tensor([[value]], type: type))
      assert ExCubecl.quantize(odd, bits: 8) == odd
    end

    for size <- [0.0, 1.0e-30, 9.0e37], bits <- [4, 8] do
      original = Nx.multiply(matrix(), size)
      errors = Nx.abs(Nx.subtract(ExCubecl.quantize(original, bits: bits), original))
      assert Nx.to_number(Nx.reduce_max(errors)) <= size * 2.5 / 2 ** bits * 1.5
    end
  end

  test "bad arguments say what was expected" do
    for {container, opts, message} <- [
          {matrix(), [], ":bits to be 4 or 8, got: nil"},
          {matrix(), [bits: 3], ":bits to be 4 or 8, got: 3"},
          {matrix(), [bits: 4, axis: 2], ":axis to be 0 or 1"},
          {matrix(), [bit: 4], "unknown keys [:bit]"},
          {matrix(), 4, "options as a keyword list"},
          {:weights, [bits: 4], "a tensor or a container"},
          {Nx.template({64, 64}, :f32), [bits: 4], "tensors with data"}
        ] do
      error = assert_raise ArgumentError, fn -> ExCubecl.quantize(container, opts) end
      assert error.message =~ message
    end
  end

  test "tied tables are held once, and calls add nothing to what the weights hold" do
    before = live_bytes()
    tables = Map.new(["token_embedding", "lm_head"], &{&1, matrix({2048, 512})})
    params = ExCubecl.quantize(Map.put(tables, "kernel", matrix({512, 512})), bits: 4)
    Enum.each(tables, fn {_name, table} -> Nx.backend_deallocate(table) end)

    for precision <- [:default, :int8], _call <- 1..3 do
      ExCubecl.jit_apply(&Nx.dot/2, [matrix({9, 512}), params["kernel"]], precision: precision)
    end

    stored = div(2048 * 512 * 17, 16) + div(512 * 512 * 9, 16)

    assert eventually(fn ->
             :erlang.garbage_collect() and live_bytes() - before < 1.1 * stored
           end)

    assert map_size(params) == 3
  end

  test "a loop gathers from a table and multiplies by it with no decoded copy" do
    params = %{embedding: Nx.as_type(matrix({999, 96}), :bf16), kernel: matrix({96, 96})}
    params = ExCubecl.quantize(params, bits: 4)
    table = Nx.as_type(params.embedding, :f32)
    explanation = ExCubecl.explain(&decode_steps/3, [table, params.kernel, 1])
    assert explanation.peak_bytes < 20_000
    assert ["matmul_q4", "matmul_q8"] -- Enum.map(explanation.kernels, & &1.kind) == []
  end
end
