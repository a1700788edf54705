# Streams a reply from SmolLM2, whose weights are quantised to 4 bits.
#
#     make example NAME=chat ARGS="'Why is the sky blue?'"
Code.require_file("support/options.exs", __DIR__)
Examples.Options.use_device()

repository = Examples.Options.repository("HuggingFaceTB/SmolLM2-135M-Instruct")
{:ok, model} = Bumblebee.load_model(repository)
model = update_in(model.params, &ExCubecl.quantize(&1, bits: 4))
{:ok, tokenizer} = Bumblebee.load_tokenizer(repository, type: :gpt2)
{:ok, config} = Bumblebee.load_generation_config(repository)
config = Bumblebee.configure(config, max_new_tokens: 200, no_repeat_ngram_length: 6)

serving =
  Bumblebee.Text.generation(model, tokenizer, config,
    compile: [batch_size: 1, sequence_length: [64, 512]],
    defn_options: [precision: :int8] ++ Nx.Defn.default_options(),
    stream: true
  )

for question <- Examples.Options.texts(["What is a good way to learn a programming language?"]) do
  IO.puts("> #{question}\n")
  prompt = "<|im_start|>user\n#{question}<|im_end|>\n<|im_start|>assistant\n"
  serving |> Nx.Serving.run(prompt) |> Enum.each(&IO.write/1)
  IO.puts("\n")
end
