defmodule ExCubecl.Peer do
  @moduledoc false
  # A fresh VM with ExCubecl started, for tests that measure a whole node or could harm one. It is
  # driven through its standard input, and ends with the test.

  @doc """
  Options: `:config` for the application, `:env`, `:memory_cap` in bytes, and `distributed: true` for
  a node that others on the loopback interface can reach.
  """
  @spec start(keyword()) :: pid()
  def start(opts \\ []) do
    paths = for path <- :code.get_path(), not List.starts_with?(path, :code.lib_dir()), do: path
    arguments = ~w(-kernel logger_level warning -pa)c ++ paths

    options =
      %{connection: :standard_io, args: arguments, env: opts[:env] || [], wait_boot: 60_000}
      |> cap_memory(opts[:memory_cap])
      |> distribute(opts[:distributed])

    {:ok, peer, _node} = :peer.start_link(options)
    config = Keyword.merge([recompile_warning: false], opts[:config] || [])
    :ok = call(peer, Application, :put_all_env, [[ex_cubecl: config]])
    {:ok, _started} = call(peer, Application, :ensure_all_started, [:ex_cubecl])
    peer
  end

  @spec call(pid(), module(), atom(), list()) :: term()
  def call(peer, module, function, arguments \\ []),
    do: :peer.call(peer, module, function, arguments, :infinity)

  @doc "Calls one function in a VM of its own."
  @spec run(module(), atom(), list(), keyword()) :: term()
  def run(module, function, arguments, opts \\ []) do
    peer = start(opts)
    tap(call(peer, module, function, arguments), fn _result -> :peer.stop(peer) end)
  end

  defp cap_memory(options, nil), do: options

  defp cap_memory(options, bytes) do
    script = ~c"ulimit -d #{div(bytes, 1024)}; exec erl \"$@\""
    Map.put(options, :exec, {~c"/bin/sh", [~c"-c", script, ~c"erl"]})
  end

  defp distribute(options, nil), do: options

  defp distribute(options, true) do
    {:ok, socket} = :gen_tcp.listen(0, ip: {127, 0, 0, 1})
    {:ok, port} = :inet.port(socket)
    :gen_tcp.close(socket)

    arguments =
      ~w(-setcookie #{cookie()} -start_epmd false -epmd_module Elixir.ExCubecl.Peer.Ports)c ++
        ~w(-kernel inet_dist_use_interface {127,0,0,1})c

    Map.merge(options, %{
      name: ~c"#{port}",
      host: ~c"127.0.0.1",
      longnames: true,
      args: arguments ++ options.args
    })
  end

  defp cookie do
    with nil <- Process.get(__MODULE__) do
      tap("c#{:rand.uniform(2 ** 64)}", &Process.put(__MODULE__, &1))
    end
  end

  defmodule Ports do
    @moduledoc false
    # Stands in for epmd, which would outlive the tests: a node's name is its port.

    def start_link, do: :ignore
    def register_node(_name, _port, _family), do: {:ok, 1}
    def listen_port_please(name, _host), do: {:ok, port(name)}
    def port_please(name, _address), do: {:port, port(name), 6}
    def address_please(_name, _host, _family), do: {:ok, {127, 0, 0, 1}}
    def names(_host), do: {:error, :address}

    defp port(name), do: name |> to_string() |> String.to_integer()
  end
end
