defmodule Bench.ExportedChat do
  @moduledoc """
  Exports SmolLM2 as `examples/chat_to_c.exs` does, and checks its C program: `make check-chat`.

  The tokens are compared with those of the same step function under jit. The speed is compared with
  the quicker of that and Bumblebee's own generation, which is one compiled loop.
  """

  alias Bench.{Peer, Pretrained}
  alias Examples.Chat

  @compile {:no_warn_undefined, Chat}

  @question "What is a good way to learn a programming language?"
  @tokens 100
  @emulated_tokens 12
  @rounds 7

  @most_file_bytes 110_000_000
  @least_speed 0.9
  @most_memory_per_file_byte 1.3

  @doc "Takes the file to write, the program, and the command that runs it on Arm."
  @spec main([String.t()]) :: :ok
  def main([path, program | on_arm]) do
    Code.require_file("../../../examples/support/chat.exs", __DIR__)
    Nx.global_default_backend(ExCubecl.Backend)
    {:ok, _pid} = Peer.start_link()
    chat = Chat.load(Pretrained.repository(:smollm2))
    :ok = Chat.export(chat, path)
    file = File.stat!(path).size
    prompt = Chat.prompt(chat, @question)
    # This one goes through every entry.
    long = Chat.prompt(chat, String.slice(Enum.join(Pretrained.paragraphs(), " "), 0, 600))

    verdicts = [
      verdict(file < @most_file_bytes, "The file has #{file} bytes"),
      check_tokens([program], path, chat, prompt, @tokens),
      check_tokens([program], path, chat, long, @tokens),
      check_full_cache(program, path, long),
      check_memory(from_c([program], path, long, @tokens).bytes, path),
      check_speed([program], path, chat, prompt),
      check_tokens(on_arm, path, chat, prompt, @emulated_tokens)
    ]

    if Enum.all?(verdicts), do: :ok, else: Mix.raise("Some checks failed")
  end

  defp check_tokens(command, path, chat, prompt, count) do
    {found, expected} = {from_c(command, path, prompt, count).ids, by_steps(chat, prompt, count)}
    same = found |> Enum.zip(expected) |> Enum.take_while(fn {a, b} -> a == b end) |> length()

    verdict(
      found == expected and found != [],
      "#{Path.basename(List.last(command))} gives #{same} of jit's #{length(expected)} tokens, " <>
        "after a prompt of #{length(prompt)}"
    )
  end

  defp check_full_cache(program, path, prompt) do
    ids = prompt |> Stream.cycle() |> Enum.take(Chat.context() + 1)
    arguments = [path | Enum.map([@tokens | ids], &Integer.to_string/1)]
    {output, status} = System.cmd(program, arguments, stderr_to_stdout: true)

    verdict(
      status == 1 and output =~ "The cache is full, after 0 tokens",
      "A prompt of #{length(ids)} tokens gives: #{String.trim(output)}"
    )
  end

  defp check_memory(bytes, path) do
    {:ok, program} = ExCubecl.load(path)
    {:ok, %{bytes: cache}} = ExCubecl.state(program)
    ratio = (bytes - cache) / File.stat!(path).size

    verdict(
      ratio < @most_memory_per_file_byte,
      "C holds #{bytes} bytes: its cache of #{cache}, and #{Float.round(ratio, 2)} times the file"
    )
  end

  defp check_speed(command, path, chat, prompt) do
    generate =
      ExCubecl.jit(Pretrained.greedy_tokens(chat.model, :smollm2, @tokens), precision: :int8)

    ids = Nx.s32([prompt])

    in_one_loop = fn ->
      Nx.to_flat_list(generate.(chat.model.params, ids, Nx.broadcast(1, ids)))
    end

    %{ids: reply} = from_c(command, path, prompt, @tokens)
    if length(reply) < @tokens, do: Mix.raise("The reply is too short to time")

    same =
      reply |> Enum.zip(in_one_loop.()) |> Enum.take_while(fn {a, b} -> a == b end) |> length()

    rounds =
      for _round <- 1..@rounds do
        [
          from_c(command, path, prompt, @tokens).milliseconds,
          milliseconds(fn -> by_steps(chat, prompt, @tokens) end),
          milliseconds(in_one_loop)
        ]
      end

    [c, steps, loop] = Enum.zip_with(rounds, &round(1000 * @tokens / median(&1)))

    verdict(
      c >= @least_speed * max(steps, loop),
      "Tokens a second, with the prompt's time: #{c} from C, #{steps} by steps under jit, and " <>
        "#{loop} by Bumblebee's loop under jit, whose first #{same} tokens are the same"
    )
  end

  defp by_steps(chat, prompt, count) do
    {step, end_id} = {ExCubecl.jit(chat.step, precision: :int8), Chat.end_id(chat)}

    feed = fn ids, %{cache: cache} ->
      step.(chat.model.params, %{input_ids: Nx.s32([ids]), cache: cache})
    end

    prompt
    |> pieces()
    |> Enum.reduce(chat, feed)
    |> Stream.iterate(&feed.([Nx.to_number(&1.next_id)], &1))
    |> Stream.map(&Nx.to_number(&1.next_id))
    |> Stream.take_while(&(&1 != end_id))
    |> Enum.take(count)
  end

  defp pieces([]), do: []

  defp pieces(ids) do
    {piece, rest} = Enum.split(ids, Enum.find(Chat.lengths(), &(&1 <= length(ids))))
    [piece | pieces(rest)]
  end

  defp from_c([program | arguments], path, prompt, count) do
    arguments = arguments ++ [path | Enum.map([count | prompt], &Integer.to_string/1)]
    {output, 0} = System.cmd(program, arguments, stderr_to_stdout: true)

    [_all, ids, time, bytes] =
      Regex.run(~r/\nids:(.*)\n.* in (\S+) ms, .* (\d+) bytes\n\z/, output)

    %{
      ids: Enum.map(String.split(ids), &String.to_integer/1),
      milliseconds: String.to_float(time),
      bytes: String.to_integer(bytes)
    }
  end

  defp verdict(holds?, text) do
    IO.puts(if(holds?, do: "ok     ", else: "FAILED ") <> text)
    holds?
  end

  defp milliseconds(call), do: elem(:timer.tc(call), 0) / 1000
  defp median(samples), do: samples |> Enum.sort() |> Enum.at(div(length(samples), 2))
end
