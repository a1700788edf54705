# Continues a prompt with distilgpt2, printing the words as the compiled loop produces them.
#
#     make example NAME=streamed_text ARGS="'Once upon a time'"
Code.require_file("support/options.exs", __DIR__)
Examples.Options.use_device()

repository = Examples.Options.repository("distilbert/distilgpt2")
{:ok, model} = Bumblebee.load_model(repository)
{:ok, tokenizer} = Bumblebee.load_tokenizer(repository)
{:ok, config} = Bumblebee.load_generation_config(repository)

config =
  Bumblebee.configure(config,
    max_new_tokens: 64,
    strategy: %{type: :multinomial_sampling, top_k: 40, top_p: 0.9}
  )

serving =
  Bumblebee.Text.generation(model, tokenizer, config,
    compile: [batch_size: 1, sequence_length: 32],
    defn_options: Nx.Defn.default_options(),
    stream: true
  )

for prompt <- Examples.Options.texts(["The best thing about functional programming is"]) do
  IO.write(prompt)
  serving |> Nx.Serving.run(prompt) |> Enum.each(&IO.write/1)
  IO.puts("")
end
