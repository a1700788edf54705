defmodule ExCubecl.Production.ClusterTest do
  use ExUnit.Case, async: true

  alias ExCubecl.{Error, Peer, TestDevices}
  alias ExCubecl.Production.{Cluster, Workloads}

  @moduletag timeout: :timer.minutes(5)

  test "tensors and compiled functions cross between nodes" do
    [{here, _}, {_, other}] = cluster(2)

    for device <- TestDevices.all() do
      assert Peer.call(here, Cluster, :use_remote_tensor, [other, device, true]) ==
               List.duplicate([1, 2, 3], 5)

      assert %Error{reason: :unreachable, message: message} =
               Peer.call(here, Cluster, :use_remote_tensor, [other, device, false])

      assert message =~ "Nx.backend_copy"

      assert Peer.call(here, Cluster, :use_remote_quantized, [other, device]) ==
               List.duplicate(true, 6)

      assert Peer.call(here, Cluster, :send_compiled, [other, device]) == {other, [3, 5, 7]}
    end
  end

  test "a serving spread over two nodes goes on when one dies" do
    [{client, _}, {first, first_node}, {second, second_node}] = cluster(3)
    Peer.call(first, Workloads, :serve, [Spread, :cpu])
    Peer.call(second, Workloads, :serve, [Spread, List.last(TestDevices.all())])
    assert Peer.call(client, Cluster, :await_servings, [2])

    assert Peer.call(client, Cluster, :answering_nodes, [Spread]) ==
             Enum.sort([first_node, second_node])

    :peer.stop(first)
    assert Peer.call(client, Cluster, :await_servings, [1])
    assert Peer.call(client, Cluster, :answering_nodes, [Spread]) == [second_node]
  end

  defp cluster(count) do
    peers =
      for _ <- 1..count,
          peer = Peer.start(distributed: true),
          do: {peer, Peer.call(peer, Node, :self)}

    for {peer, _} <- peers,
        {_, node} <- peers,
        do: assert(Peer.call(peer, Node, :connect, [node]))

    peers
  end
end
