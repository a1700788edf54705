defmodule ExCubecl.Test.Examples do
  @moduledoc """
  Runs the examples in a module's documentation, as `ExUnit.DocTest` does, but compares the floats in
  printed results as numbers. All else in a result, and every integer, must match exactly.
  """

  import ExUnit.Assertions

  @typedoc "Consecutive `iex>` prompts that share variables, each with what it should print."
  @type example :: %{name: String.t(), steps: [{String.t(), String.t()}]}

  @float ~r/[-+]?\d+\.\d+(?:e-?\d+)?/

  # A few units in the last place of each type.
  @tolerances [
    {~r/\b(f8|f8_e4m3fn)\b/, 0.25},
    {~r/\bbf16\b/, 1.0e-2},
    {~r/\bf16\b/, 2.0e-3},
    {~r/\b(f64|c128)\b/, 1.0e-14}
  ]
  @f32_tolerance 1.0e-6

  @spec of(module()) :: [example()]
  def of(module) do
    {:docs_v1, _, _, _, moduledoc, _, docs} = Code.fetch_docs(module)
    functions = for {{_, name, arity}, _, _, doc, _} <- docs, do: {"#{name}/#{arity}", doc}

    for {place, %{"en" => text}} <- [{"moduledoc", moduledoc} | functions],
        {steps, index} <- text |> parse() |> Enum.with_index(1),
        do: %{name: "#{inspect(module)}.#{place} (#{index})", steps: steps}
  end

  @doc "Whether any of its code or results holds the text."
  @spec mentions?(example(), String.t()) :: boolean()
  def mentions?(example, text),
    do: Enum.any?(example.steps, &(elem(&1, 0) <> elem(&1, 1) =~ text))

  @doc "Floats may differ by a few units in the last place of the largest in the result."
  @spec run(example()) :: :ok
  def run(%{steps: steps}) do
    {_binding, _env} = Enum.reduce(steps, {[], Code.env_for_eval([])}, &step/2)
    :ok
  end

  defp parse(text) do
    for [block] <- Regex.scan(~r/^ *iex(?:\(\d+\))?>.*(?:\n *(?!```)\S.*)*/m, text) do
      for prompt <- block |> String.split(~r/^ *iex(\(\d+\))?>/m) |> tl() do
        [first | rest] = String.split(prompt, "\n", trim: true)

        {more, result} =
          rest |> Enum.map(&String.trim/1) |> Enum.split_while(&(&1 =~ ~r/^\.\.\.>/))

        code = [first | Enum.map(more, &String.replace_prefix(&1, "...>", ""))]
        {Enum.join(code, "\n"), Enum.join(result, "\n")}
      end
      |> join_silent_steps()
    end
  end

  # An expression may go on over several prompts.
  defp join_silent_steps([{code, ""}, {next, result} | rest]),
    do: join_silent_steps([{code <> "\n" <> next, result} | rest])

  defp join_silent_steps([step | rest]), do: [step | join_silent_steps(rest)]
  defp join_silent_steps([]), do: []

  defp step({code, "** " <> expected}, scope) do
    error = Exception.normalize(:error, catch_error(evaluate(code, scope)))

    assert squash("(#{inspect(error.__struct__)}) #{Exception.message(error)}") ==
             squash(expected)

    scope
  end

  defp step({code, expected}, scope) do
    {value, scope} = evaluate(code, scope)

    cond do
      expected == "" -> :ok
      expected =~ ~r/^#[A-Z]/ -> compare(inspect(value), expected, code)
      true -> compare(whole(value), whole(elem(evaluate(expected, scope), 0)), code)
    end

    scope
  end

  defp whole(value), do: inspect(value, limit: :infinity)

  defp evaluate(code, {binding, env}) do
    evaluate = fn -> Code.eval_quoted_with_env(Code.string_to_quoted!(code), binding, env) end
    # Some examples are of deprecated functions.
    {{value, binding, env}, _warnings} = Code.with_diagnostics(evaluate)
    {value, {binding, env}}
  end

  defp compare(actual, expected, code) do
    own =
      Enum.find_value(@tolerances, @f32_tolerance, fn {type, own} -> expected =~ type && own end)

    [{actual_text, actual_floats}, {text, floats}] = Enum.map([actual, expected], &split/1)
    bound = own * Enum.reduce(floats, 0.0, &max(abs(&1), &2))
    close? = Enum.all?(Enum.zip_with(actual_floats, floats, &(abs(&1 - &2) <= bound)))
    assert actual_text == text and close?, "#{code}\n\ngave\n#{actual}\n\ninstead of\n#{expected}"
  end

  defp split(text) do
    floats = for [float] <- Regex.scan(@float, text), do: elem(Float.parse(float), 0)
    {text |> String.replace(@float, "_") |> squash(), floats}
  end

  defp squash(text), do: String.replace(text, ~r/\s+/, "")
end
