# Exports SmolLM2 in 4 bits to one file, and streams a reply from chat_to_c.c, with no BEAM.
#
#     make example NAME=chat_to_c ARGS="'Why is the sky blue?'"
Code.require_file("support/options.exs", __DIR__)
Code.require_file("support/chat.exs", __DIR__)
Nx.global_default_backend(ExCubecl.Backend)

root = Path.expand("..", __DIR__)
{_output, 0} = System.cmd("make", ["--silent", "library"], cd: root, into: IO.stream())
folder = Path.join(root, "_build/c")
path = Path.join(folder, "smollm2.excubecl")

# support/chat.exs has the calls of Bumblebee.load_model/2 and ExCubecl.export/3.
chat = Examples.Chat.load(Examples.Options.repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
:ok = Examples.Chat.export(chat, path)
IO.puts("#{path} has #{File.stat!(path).size} bytes")

source = Path.join(__DIR__, "chat_to_c.c")
flags = ~w(-O2 -Iinclude lib/libex_cubecl.a -lpthread -ldl -lm -o chat)
{_output, 0} = System.cmd("cc", [source | flags], cd: folder)

for question <- Examples.Options.texts(["What is a good way to learn a programming language?"]) do
  IO.puts("\n> #{question}\n")
  ids = Enum.map(Examples.Chat.prompt(chat, question), &Integer.to_string/1)
  # It writes to the terminal itself, since a token may end within a character.
  options = [:nouse_stdio, :exit_status, args: [path, "200" | ids]]
  port = Port.open({:spawn_executable, "#{folder}/chat"}, options)
  0 = receive do: ({^port, {:exit_status, status}} -> status)
end
