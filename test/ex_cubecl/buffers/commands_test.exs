defmodule ExCubecl.CommandsTest do
  # These count the node's memory and cache misses.
  use ExUnit.Case, async: false

  # Too long to be done inside `submit`.
  @len 200_000

  for device <- ExCubecl.TestDevices.all() do
    describe "on #{inspect(device)}" do
      @describetag opts: [device: device]

      test "commands that share a buffer keep their order", %{opts: opts} do
        [total, one, early] = for value <- [0, 1, 0], do: filled(value, opts)
        for _ <- 1..10, do: {:ok, _id} = ExCubecl.submit("elementwise_add", [total, one], total)
        {:ok, copy} = ExCubecl.submit("elementwise_add", [total], early)
        {:ok, _id} = ExCubecl.submit("elementwise_mul", [total, total], total)
        assert ExCubecl.write(one, bytes(5)) == :ok
        {:ok, _id} = ExCubecl.submit("elementwise_sub", [total, one], total)
        assert value(total) == 95
        assert ExCubecl.poll(copy) == {:ok, :completed}
        assert value(early) == 10
      end

      test "a fence completes after every earlier command", %{opts: opts} do
        buffers = for _ <- 1..30, do: filled(1, opts)

        ids =
          for buffer <- buffers,
              do: elem(ExCubecl.submit("elementwise_add", [buffer, buffer], buffer), 1)

        assert {:ok, fence} = ExCubecl.submit("blur")
        assert ExCubecl.wait(fence) == :ok
        assert Enum.uniq(Enum.map([fence | ids], &ExCubecl.poll/1)) == [{:ok, :completed}]
        assert Process.info(self(), :messages) == {:messages, []}
      end

      test "many processes neither deadlock, lose an update nor read half a result", %{opts: opts} do
        [a, b, one] = for value <- [0, 0, 1], do: filled(value, opts)

        work = fn index ->
          {call, order} =
            if rem(index, 2) == 0,
              do: {&ExCubecl.submit/3, [a, b]},
              else: {&ExCubecl.run_kernel/3, [b, a]}

          for _ <- 1..10, buffer <- order do
            assert {:ok, _id} = call.("elementwise_add", [one, buffer], buffer)
            assert value(buffer) in 1..160
          end
        end

        1..16 |> Enum.map(&Task.async(fn -> work.(&1) end)) |> Task.await_many(:infinity)
        assert {value(a), value(b)} == {160, 160}
      end

      test "commands outlive their process", %{opts: opts} do
        total = filled(0, opts)
        parent = self()

        child =
          spawn(fn ->
            one = filled(1, opts)
            for _ <- 1..20, do: ExCubecl.submit("elementwise_add", [total, one], total)
            send(parent, :submitted)
            ExCubecl.read(total)
          end)

        assert_receive :submitted, 30_000
        Process.exit(child, :kill)
        assert value(total) == 20
      end

      test "a pipeline is one kernel, shows every stage, and compiles once", %{opts: opts} do
        [x, sum, rectified, output] = for value <- [-3, 0, 9, 0], do: filled(value, opts)
        {:ok, pipeline} = ExCubecl.pipeline()
        assert ExCubecl.pipeline_add(pipeline, "elementwise_add", [x, x], sum) == :ok
        assert ExCubecl.pipeline_add(pipeline, "relu", [sum], rectified) == :ok
        assert ExCubecl.pipeline_add(pipeline, "elementwise_add", [rectified, x], output) == :ok

        assert {:ok, ids} = ExCubecl.pipeline_run(pipeline)

        assert ids |> Enum.uniq() |> Enum.map(&ExCubecl.poll/1) ==
                 List.duplicate({:ok, :completed}, 3)

        assert Enum.map([sum, rectified, output], &value/1) == [-6, 0, -3]
        assert {:ok, %{kernels: [_one]}} = ExCubecl.pipeline_explain(pipeline)

        misses = ExCubecl.stats().cache.misses
        ExCubecl.write(x, bytes(4))
        assert {:ok, [_, _, _]} = ExCubecl.pipeline_submit(pipeline)
        assert Enum.map([sum, rectified, output], &value/1) == [8, 8, 12]
        assert ExCubecl.stats().cache.misses == misses
      end

      test "a stage reads what the one before it stored", %{opts: opts} do
        # In f16, 2048 + 1 rounds to 2048.
        [large, one, sum, rest] =
          for value <- [2048, 1, 0, 9], do: elem(ExCubecl.buffer([value], [1], :f16, opts), 1)

        {:ok, pipeline} = ExCubecl.pipeline()
        :ok = ExCubecl.pipeline_add(pipeline, "elementwise_add", [large, one], sum)
        :ok = ExCubecl.pipeline_add(pipeline, "elementwise_sub", [sum, large], rest)
        assert {:ok, [_, _]} = ExCubecl.pipeline_run(pipeline)
        assert ExCubecl.read(sum) == ExCubecl.read(large)
        assert ExCubecl.read(rest) == {:ok, <<0.0::native-float-16>>}
      end

      test "a pipeline may rewrite its buffers, and grow after a run", %{opts: opts} do
        [x, copy] = for value <- [1, 0], do: filled(value, opts)
        {:ok, pipeline} = ExCubecl.pipeline()
        :ok = ExCubecl.pipeline_add(pipeline, "elementwise_add", [x], copy)
        :ok = ExCubecl.pipeline_add(pipeline, "elementwise_add", [x, x], x)
        assert {:ok, [_, _]} = ExCubecl.pipeline_run(pipeline)
        :ok = ExCubecl.pipeline_add(pipeline, "elementwise_mul", [x, copy], x)
        assert {:ok, [_, _, _]} = ExCubecl.pipeline_submit(pipeline)
        assert ExCubecl.pipeline_free(pipeline) == :ok
        assert {value(x), value(copy)} == {8, 2}
      end
    end
  end

  test "a command that fails reports it, changes nothing and holds nothing up" do
    {:ok, x} = ExCubecl.buffer([3], [1, 1, 1, 1], :f32, device: :cpu)
    # The padded input, of 2⁴⁸ elements and more, is made in memory.
    params = %{padding: 2 ** 23, strides: 2 ** 23}
    {:ok, kernel} = ExCubecl.buffer(List.duplicate(1, 4), [1, 1, 2, 2], :f32, device: :cpu)
    {:ok, output} = ExCubecl.buffer([1, 2, 3, 4], [1, 1, 2, 2], :f32, device: :cpu)

    assert {:error, "out of memory" <> _} =
             ExCubecl.run_kernel("conv2d", [x, kernel], output, params)

    assert {:ok, id} = ExCubecl.submit("conv2d", [x, kernel], output, params)
    assert {:ok, _id} = ExCubecl.run_kernel("elementwise_add", [output, kernel], output)
    assert {:error, "out of memory" <> _} = ExCubecl.wait(id)
    assert ExCubecl.poll(id) == {:ok, :failed}
    assert ExCubecl.read(output) == {:ok, for(x <- 2..5, into: <<>>, do: <<x::native-float-32>>)}
  end

  test "a freed pipeline and an unknown id are errors" do
    {{:ok, freed}, x} = {ExCubecl.pipeline(), filled(0, [])}
    :ok = ExCubecl.pipeline_free(freed)

    for bad <- [freed, make_ref(), 42, x, {"relu", [x], x, []}] do
      for function <- [:pipeline_run, :pipeline_submit, :pipeline_explain, :pipeline_free] do
        assert {:error, message} = apply(ExCubecl, function, [bad])
        assert message =~ "pipeline"
      end

      assert {:error, _message} = ExCubecl.pipeline_add(bad, "relu", [x], x)
      assert {:error, "expected a command id" <> _} = ExCubecl.poll(bad)
      assert {:error, "expected a command id" <> _} = ExCubecl.wait(bad)
      assert {:error, "expected a label" <> _} = ExCubecl.submit(bad)
    end
  end

  test "a million commands leave memory flat" do
    # Tiny commands run at once, and the others are queued.
    for {len, count} <- [{1, 900_000}, {30_000, 100_000}] do
      [total, one] =
        for value <- [0, 1],
            do: elem(ExCubecl.buffer(bytes(value, len), [len], :s32, device: :cpu), 1)

      memory_after = fn count ->
        Enum.each(1..count, fn _ ->
          {:ok, _id} = ExCubecl.submit("elementwise_add", [total, one], total)
        end)

        {:ok, fence} = ExCubecl.submit("all")
        :ok = ExCubecl.wait(fence)
        :erlang.garbage_collect()
        :erlang.memory(:total) + ExCubecl.stats().memory.cpu.live_bytes
      end

      before = memory_after.(1000)
      assert memory_after.(count) - before < 2_000_000
      assert ExCubecl.read(total) == {:ok, bytes(count + 1000, len)}
    end
  end

  defp bytes(value, len \\ @len), do: :binary.copy(<<value::native-32>>, len)

  defp filled(value, opts) do
    {:ok, buffer} = ExCubecl.buffer(bytes(value), [@len], :s32, opts)
    buffer
  end

  defp value(buffer) do
    assert {:ok, <<value::native-signed-32, _rest::binary>> = all} = ExCubecl.read(buffer)
    assert all == bytes(value)
    value
  end
end
