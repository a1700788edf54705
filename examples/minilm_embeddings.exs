# Embeds sentences with all-MiniLM-L6-v2 behind an Nx.Serving, and ranks them against the first.
#
#     make example NAME=minilm_embeddings ARGS="--device gpu"
Code.require_file("support/options.exs", __DIR__)
Examples.Options.use_device()

repository = Examples.Options.repository("sentence-transformers/all-MiniLM-L6-v2")
{:ok, model} = Bumblebee.load_model(repository)
{:ok, tokenizer} = Bumblebee.load_tokenizer(repository)

serving =
  Bumblebee.Text.text_embedding(model, tokenizer,
    output_attribute: :hidden_state,
    output_pool: :mean_pooling,
    embedding_processor: :l2_norm,
    compile: [batch_size: 4, sequence_length: 32],
    defn_options: Nx.Defn.default_options()
  )

{:ok, _pid} = Nx.Serving.start_link(serving: serving, name: Embeddings)

sentences =
  Examples.Options.texts([
    "How do I make my neural network run faster?",
    "The soup needs a little more salt.",
    "Fusing kernels speeds up model inference.",
    "Our train to the coast leaves at noon."
  ])

{microseconds, results} = :timer.tc(fn -> Nx.Serving.batched_run(Embeddings, sentences) end)
embeddings = results |> Enum.map(& &1.embedding) |> Nx.stack()
similarities = embeddings |> Nx.dot(embeddings[0]) |> Nx.to_list()

IO.puts("Embedded #{length(sentences)} sentences in #{div(microseconds, 1000)} ms.\n")

for {similarity, sentence} <- similarities |> Enum.zip(sentences) |> Enum.sort(:desc) do
  :io.format("~6.3f  ~ts~n", [similarity, sentence])
end
