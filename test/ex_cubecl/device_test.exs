defmodule ExCubecl.DeviceTest do
  use ExUnit.Case, async: true

  alias ExCubecl.{Device, Error, Peer}

  doctest Device

  test "the default device is the CPU, and the others follow it" do
    assert ExCubecl.available?()

    assert %{device: :cpu, gpu: false, name: _, backend: _, mobile_ffi: true} =
             info = ExCubecl.device_info()

    assert info.version == to_string(Application.spec(:ex_cubecl, :vsn))
    assert [^info | gpus] = ExCubecl.devices()
    assert Enum.all?(gpus, & &1.gpu)
  end

  test "a device that does not exist is an error" do
    assert_raise ArgumentError, ~r/expected :device/, fn -> Device.resolve(device: :tpu) end
    assert %Error{reason: :device} = catch_error(Device.resolve(device: {:gpu, 99}))
  end

  test "the number of threads can be set" do
    assert %{threads: 3} = Peer.run(ExCubecl, :device_info, [], config: [threads: 3])
  end
end
