defmodule ExCubecl.Explanation do
  @moduledoc """
  What the compiler made of a function.

  Inspecting one shows a summary, `to_string/1` gives everything, and `to_mermaid/1` and `to_dot/1`
  draw it.

  | Field | Holds |
  |---|---|
  | `:graph`, `:rewritten` | The IR as text, before and after the rewrite rules |
  | `:op_count` | How many ops the first has, apart from parameters and constants |
  | `:rules` | Each rule that fired, with how often |
  | `:kernels` | One `t:kernel/0` for each launch in the program |
  | `:steps` | The program as text: launches, jumps and where memory is released |
  | `:peak_bytes` | The most memory that the plan holds at once |

  Inside a program a tensor is flat, so a kernel's `f32[2048]` may be a matrix of 64 x 32. The op
  `contract` is any `dot` or convolution. A `row` kernel reduces a row and goes over it again, as softmax
  does. In a drawing, `join` is a loop's state or a branch's result, and `branch` the test of either.
  `parts` bundles many partial writes to one tensor.
  """

  alias ExCubecl.{Device, Format}

  @enforce_keys [
    :device,
    :graph,
    :rewritten,
    :op_count,
    :rules,
    :kernels,
    :steps,
    :peak_bytes,
    :drawing
  ]
  defstruct @enforce_keys

  @typedoc """
  One launch. `:boundary` says why it was not fused with what follows, and `:fallback` why it is on
  the CPU in a program for a GPU. `:bytes` is the size of its operands.
  """
  @type kernel :: %{
          step: non_neg_integer(),
          kind: String.t(),
          device: Device.t(),
          fallback: String.t() | nil,
          ops: [String.t()],
          boundary: String.t(),
          inputs: [String.t()],
          outputs: [String.t()],
          bytes: non_neg_integer(),
          code: String.t(),
          wgsl: String.t() | nil
        }

  @typedoc "Each node is a label, and the index of its kernel if it has one. Edges join node indices."
  @type drawing :: %{
          nodes: [{String.t(), non_neg_integer() | nil}],
          edges: [{non_neg_integer(), non_neg_integer()}]
        }

  @type t :: %__MODULE__{
          device: Device.t(),
          graph: String.t(),
          rewritten: String.t(),
          op_count: non_neg_integer(),
          rules: [{String.t(), pos_integer()}],
          kernels: [kernel()],
          steps: String.t(),
          peak_bytes: non_neg_integer(),
          drawing: drawing()
        }

  @doc "The counts, the rules and a few lines on each kernel."
  @spec summary(t()) :: String.t()
  def summary(%__MODULE__{} = explanation) do
    %{op_count: ops, kernels: kernels, rules: rules} = explanation
    fired = Enum.map_join(rules, ", ", fn {name, count} -> Format.times(name, count) end)

    headline =
      "#{Format.count(ops, "op")} in #{Format.count(length(kernels), "kernel")} on " <>
        "#{Format.device(explanation.device)}, peak memory #{Format.bytes(explanation.peak_bytes)}"

    Enum.join([headline | labelled("", rules: fired)] ++ describe(kernels), "\n")
  end

  @doc "A Mermaid flowchart with a group for each kernel. Livebook shows it with `Kino.Mermaid.new/1`."
  @spec to_mermaid(t()) :: String.t()
  def to_mermaid(%__MODULE__{} = explanation) do
    draw(explanation, {"flowchart TD", []}, fn
      {:outside, id, label} -> ~s{n#{id}(["#{mermaid_text(label)}"])}
      {:inside, id, label} -> ~s{  n#{id}["#{mermaid_text(label)}"]}
      # Some versions read a label as Markdown, where a number and a full stop start a list.
      {:open, index, title} -> ~s{subgraph k#{index}["#{String.replace(title, ".", ":")}"]}
      :close -> "end"
      {:edge, from, to} -> "n#{from} --> n#{to}"
    end)
  end

  @doc "The same drawing for Graphviz."
  @spec to_dot(t()) :: String.t()
  def to_dot(%__MODULE__{} = explanation) do
    head = """
    digraph program {
      graph [fontname="sans-serif", style="rounded,filled", color="#7d8fb3", fillcolor="#eef2fa", labeljust=l]
      node [fontname="sans-serif", shape=box, style=filled, fillcolor=white, height=0.3]\
    """

    draw(explanation, {head, ["}"]}, fn
      {:outside, id, label} -> "n#{id} [label=#{inspect(label)}, style=rounded]"
      {:inside, id, label} -> "  n#{id} [label=#{inspect(label)}]"
      {:open, index, title} -> "subgraph cluster_#{index} { label=#{inspect(title)}"
      :close -> "}"
      {:edge, from, to} -> "n#{from} -> n#{to}"
    end)
  end

  @doc false
  @spec title(kernel(), non_neg_integer()) :: String.t()
  def title(kernel, index), do: "#{index + 1}. #{kernel.kind} on #{Format.device(kernel.device)}"

  defp describe(kernels) do
    kernels
    |> Enum.with_index(fn kernel, index ->
      types = "(#{Format.tally(kernel.inputs)}) -> #{Format.tally(kernel.outputs)}"

      details = [
        ops: Format.tally(kernel.ops),
        boundary: kernel.boundary,
        fallback: kernel.fallback
      ]

      ["#{title(kernel, index)} #{types}" | labelled("     ", details)]
    end)
    |> Enum.concat()
  end

  defp labelled(indent, details) do
    for {label, text} <- details, text not in [nil, ""], do: "#{indent}#{label}: #{text}"
  end

  defp draw(%{drawing: drawing, kernels: kernels, device: device}, {head, tail}, line) do
    groups =
      drawing.nodes
      |> Enum.with_index()
      |> Enum.group_by(fn {{_, kernel}, _} -> kernel end, fn {{label, _}, id} -> {id, label} end)

    nodes = fn kernel, place ->
      for {id, label} <- groups[kernel] || [], do: {place, id, label}
    end

    inside =
      Enum.with_index(kernels, fn kernel, index ->
        # Edges cross a long title.
        title = String.replace_suffix(title(kernel, index), " on #{Format.device(device)}", "")
        [{:open, index, title}, nodes.(index, :inside), :close]
      end)

    edges = for {from, to} <- drawing.edges, do: {:edge, from, to}

    body =
      for part <- List.flatten([nodes.(nil, :outside), inside, edges]), do: "  " <> line.(part)

    Enum.map_join([head | body] ++ tail, &(&1 <> "\n"))
  end

  # Mermaid would break a line inside a shape.
  defp mermaid_text(label) do
    label
    |> String.replace(", ", ",")
    |> String.replace(["\"", "<", ">"], &"##{:binary.first(&1)};")
  end

  defimpl String.Chars do
    def to_string(explanation) do
      kernels =
        Enum.with_index(explanation.kernels, fn kernel, index ->
          code = if kernel.wgsl, do: "#{kernel.code}\n#{kernel.wgsl}", else: kernel.code
          {"Kernel #{@for.title(kernel, index)}", code}
        end)

      sections =
        [{"Graph", explanation.graph}, {"After rewriting", explanation.rewritten}] ++
          kernels ++ [{"Steps", explanation.steps}, {"Summary", @for.summary(explanation)}]

      Enum.map_join(sections, "\n", fn {heading, text} -> "== #{heading}\n#{text}" end)
    end
  end

  defimpl Inspect do
    def inspect(explanation, _opts), do: Format.inspected(@for, @for.summary(explanation))
  end
end
