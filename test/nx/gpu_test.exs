# `make test` runs these twice: with the adapter's own limits, and with EXCUBECL_GPU_LIMITS=portable.
for {:gpu, _index} = device <- ExCubecl.TestDevices.all() do
  defmodule ExCubecl.GpuOpsTest do
    use ExCubecl.Test.GpuCase, async: true

    use ExCubecl.Test.OpCases,
      device: device,
      f32_tolerance: 1.0e-5,
      types: ExCubecl.supported_types() -- [f: 64, c: 128]
  end

  # Apart, because only a test with "f64" in its name may leave arithmetic to the CPU.
  defmodule ExCubecl.GpuF64OpsTest do
    use ExCubecl.Test.GpuCase, async: true

    use ExCubecl.Test.OpCases,
      device: device,
      f32_tolerance: 1.0e-5,
      types: [f: 64, c: 128],
      suffix: " in f64 and c128"
  end

  defmodule ExCubecl.GpuEdgeCasesTest do
    use ExCubecl.Test.GpuCase, async: true
    use ExCubecl.Test.EdgeCases, device: device
  end

  defmodule ExCubecl.GpuTest do
    use ExCubecl.Test.GpuCase

    import ExCubecl.Test.Values

    @device device
    @backend {ExCubecl.Backend, device: device}

    test "`:gpu` is the first of the GPUs that are listed" do
      assert [%{device: :cpu}, %{device: {:gpu, 0}, gpu: true} | _] = ExCubecl.devices()
      assert Nx.iota({2}, backend: {ExCubecl.Backend, device: :gpu}).data.device == {:gpu, 0}
    end

    test "tensors of every type move to the GPU and back" do
      for type <- ExCubecl.supported_types() do
        original = Nx.tensor([0, 1, 1, 0, 1, 0, 0, 1], type: type, backend: Nx.BinaryBackend)
        on_cpu = Nx.backend_copy(original, ExCubecl.Backend)
        on_gpu = Nx.backend_transfer(on_cpu, @backend)
        assert on_gpu.data.device == @device
        assert Nx.backend_deallocate(on_cpu) == :already_deallocated

        back = Nx.backend_transfer(on_gpu, {ExCubecl.Backend, device: :cpu})
        assert {back.data.device, Nx.to_binary(back)} == {:cpu, Nx.to_binary(original)}
      end
    end

    test "loops, branches and random numbers give what the CPU does" do
      draw = fn key ->
        {integers, key} = Nx.Random.randint(key, 0, 1000, shape: {33}, type: :s64)
        {normal, key} = Nx.Random.normal(key, shape: {5, 7})
        {shuffled, _key} = Nx.Random.shuffle(key, Nx.iota({20}))
        {integers, normal, shuffled}
      end

      [expected, actual] =
        for device <- [:cpu, @device],
            do: ExCubecl.jit_apply(draw, [Nx.Random.key(2 ** 40 + 1)], device: device)

      assert_close(actual, expected)
    end

    test "eager ops on new shapes compile no shader" do
      compiled_after = fn shape ->
        x = Nx.iota(shape, type: :f32, backend: @backend)
        row = Nx.reduce_max(x, axes: [0])
        Nx.to_binary(Nx.sum(Nx.transpose(Nx.exp(Nx.subtract(x, row))), axes: [1]))
        ExCubecl.stats().shaders_compiled
      end

      assert [_same] =
               Enum.uniq(Enum.map([{3, 5}, {16, 64}, {301, 417}, {256, 512}], compiled_after))
    end

    test "a serving has a partition on each GPU", %{test: name} do
      owner = self()

      serving =
        Nx.Serving.new(
          fn opts ->
            send(owner, {:partition, opts[:device]})
            Nx.Defn.jit(&Nx.multiply(&1, 2), opts)
          end,
          compiler: ExCubecl,
          device: :gpu
        )

      start_supervised!({Nx.Serving, serving: serving, name: name, partitions: true})
      for %{gpu: true, device: gpu} <- ExCubecl.devices(), do: assert_receive({:partition, ^gpu})

      result = Nx.Serving.batched_run(name, Nx.Batch.stack([Nx.tensor([1, 2])]))
      assert Nx.to_list(result) == [[2, 4]]
    end

    # Only a software adapter's memory can be capped.
    if ExCubecl.Device.info(device).software and :os.type() == {:unix, :linux} do
      # Newer Mesa keeps its buffers in a shared file, which a cap on a process's data does not count.
      # Under a cap on its address space, that driver ignores a failed `mmap`, and crashes.
      _opened = Nx.tensor(0, backend: @backend)

      if File.read!("/proc/self/maps") =~ "allocation fd",
        do: @tag(skip: "this driver's memory cannot be capped")

      test "running out of memory raises, and the GPU goes on working" do
        peer = ExCubecl.Peer.start(memory_cap: 2 ** 31)
        count = &ExCubecl.Peer.call(peer, Nx, :iota, [{&1}, [backend: @backend]])

        assert %{reason: :out_of_memory} = error = catch_error(count.(2 ** 29))
        assert Exception.message(error) =~ ~r/gpu/i
        assert %{shape: {5}, data: %{device: @device}} = count.(5)
      end
    end

    if :os.type() == {:unix, :linux} do
      test "with no adapter, asking for one says what to install, and the CPU works" do
        hidden = for name <- ~w(VK_ICD_FILENAMES VK_DRIVER_FILES)c, do: {name, ~c"/dev/null"}
        peer = ExCubecl.Peer.start(env: hidden)
        call = &ExCubecl.Peer.call(peer, &1, &2, &3)

        assert [%{device: :cpu}] = call.(ExCubecl, :devices, [])
        error = catch_error(call.(Nx, :iota, [{2}, [backend: {ExCubecl.Backend, device: :gpu}]]))
        assert Exception.message(error) =~ "mesa-vulkan-drivers"
        assert %{shape: {2}} = call.(Nx, :iota, [{2}, [backend: ExCubecl.Backend]])
      end
    end
  end
end
