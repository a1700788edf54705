Nx.global_default_backend(ExCubecl.Backend)
Nx.Defn.global_default_options(compiler: ExCubecl)
{:ok, _pid} = Bench.Peer.start_link()

gpu? = Enum.any?(ExCubecl.devices(), & &1.gpu)

unless gpu? do
  if System.get_env("CI", "") != "", do: raise("there is no GPU adapter, and CI is set")
  IO.puts("Left out: the GPU checks, because there is no adapter.")
end

ExUnit.start(
  capture_log: true,
  timeout: :timer.minutes(10),
  exclude: if(gpu?, do: [], else: [:gpu])
)
