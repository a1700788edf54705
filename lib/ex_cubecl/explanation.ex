defmodule ExCubecl.Explanation do
  @moduledoc """
  What the compiler made of a function.

  Inspecting one shows a summary, `to_string/1` gives everything, and `to_mermaid/2` and `to_dot/2`
  draw it. With Kino, Livebook shows a table and the drawing.

  | Field | Holds |
  |---|---|
  | `:graph`, `:rewritten` | The IR as text, before and after the rewrite rules |
  | `:op_count` | How many ops the first has, apart from parameters and constants |
  | `:rules` | Each rule that fired, with how often |
  | `:kernels` | One `t:kernel/0` for each launch in the program |
  | `:steps` | The program as text: launches, jumps and where memory is released |
  | `:peak_bytes` | The most memory that the plan holds at once |

  A value that the compiler made up, and any in the IR, is flat, so its `f32[2048]` may be 64 x 32. The op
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
  the CPU in a program for a GPU.

  `:shapes` are a product's factors, attention's queries and keys, or else the largest input and the first
  output. `:layers` are the kinds of Axon layer that its ops come from, and `:reads` the paths of the
  arguments that it reads: a product's second factor, and then the largest first. `:bytes` is what one call
  reads and writes, and `:flops` twice the multiply-adds of a product or of attention. `:loop_step` is the
  last step of the loop kernel that it is in, if any.
  """
  @type kernel :: %{
          step: non_neg_integer(),
          loop_step: non_neg_integer() | nil,
          kind: String.t(),
          device: Device.t(),
          fallback: String.t() | nil,
          ops: [String.t()],
          boundary: String.t(),
          inputs: [String.t()],
          outputs: [String.t()],
          shapes: String.t(),
          layers: [String.t()],
          reads: [String.t()],
          flops: non_neg_integer(),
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

  @doc "The counts, the rules and a few lines on each kernel, or on the first so many."
  @spec summary(t(), non_neg_integer() | :infinity) :: String.t()
  def summary(%__MODULE__{kernels: kernels, rules: rules} = explanation, most \\ :infinity) do
    fired = Enum.map_join(rules, ", ", fn {name, count} -> Format.times(name, count) end)
    {shown, others} = Enum.split(kernels, min(most, length(kernels)))
    rest = if others == [], do: [], else: ["and #{Format.count(length(others), "more kernel")}"]
    lines = [headline(explanation) | labelled("", rules: fired)] ++ describe(shown) ++ rest
    Enum.join(lines, "\n")
  end

  @doc false
  @spec headline(t()) :: String.t()
  def headline(%{op_count: ops, kernels: kernels} = explanation) do
    "#{Format.count(ops, "op")} in #{Format.count(length(kernels), "kernel")} on " <>
      "#{Format.device(explanation.device)}, peak memory #{Format.bytes(explanation.peak_bytes)}"
  end

  @doc """
  A Mermaid flowchart with a group for each kernel.

  Mermaid refuses one of over 500 edges. The option `kernels: 20..29` draws only the kernels with those
  numbers, which start at 1.
  """
  @spec to_mermaid(t(), keyword()) :: String.t()
  def to_mermaid(%__MODULE__{} = explanation, opts \\ []) do
    draw(explanation, opts, {"flowchart TD", []}, fn
      {:outside, id, label} -> ~s{n#{id}(["#{mermaid_text(label)}"])}
      {:inside, id, label} -> ~s{  n#{id}["#{mermaid_text(label)}"]}
      # Some versions read a label as Markdown, where a number and a full stop start a list.
      {:open, index, title} -> ~s{subgraph k#{index}["#{String.replace(title, ".", ":")}"]}
      :close -> "end"
      {:edge, from, to} -> "n#{from} --> n#{to}"
    end)
  end

  @doc "The same drawing for Graphviz."
  @spec to_dot(t(), keyword()) :: String.t()
  def to_dot(%__MODULE__{} = explanation, opts \\ []) do
    head = """
    digraph program {
      graph [fontname="sans-serif", style="rounded,filled", color="#7d8fb3", fillcolor="#eef2fa", labeljust=l]
      node [fontname="sans-serif", shape=box, style=filled, fillcolor=white, height=0.3]\
    """

    draw(explanation, opts, {head, ["}"]}, fn
      {:outside, id, label} -> "n#{id} [label=#{dot_text(label)}, style=rounded]"
      {:inside, id, label} -> "  n#{id} [label=#{dot_text(label)}]"
      {:open, index, title} -> "subgraph cluster_#{index} { label=#{dot_text(title)}"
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
        layers: Enum.join(kernel.layers, ", "),
        reads: Enum.join(kernel.reads, ", "),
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

  defp draw(%{kernels: kernels, device: device} = explanation, opts, {head, tail}, line) do
    [kernels: numbers] = Keyword.validate!(opts, kernels: 1..length(kernels)//1)
    {shown, edges} = part(explanation, numbers)

    groups =
      Enum.group_by(shown, fn {{_, kernel}, _} -> kernel end, fn {{label, _}, id} ->
        {id, label}
      end)

    nodes = fn kernel, place ->
      for {id, label} <- groups[kernel] || [], do: {place, id, label}
    end

    inside =
      for {kernel, index} <- Enum.with_index(kernels), (index + 1) in numbers do
        # Edges cross a long title.
        title = String.replace_suffix(title(kernel, index), " on #{Format.device(device)}", "")
        [{:open, index, title}, nodes.(index, :inside), :close]
      end

    edges = for {from, to} <- edges, do: {:edge, from, to}

    body =
      for part <- List.flatten([nodes.(nil, :outside), inside, edges]), do: "  " <> line.(part)

    Enum.map_join([head | body] ++ tail, &(&1 <> "\n"))
  end

  # The nodes of the kernels with these numbers, those outside any kernel that they touch, and the edges.
  defp part(%{drawing: %{nodes: nodes, edges: edges}, kernels: kernels}, numbers) do
    owners = nodes |> Enum.map(&elem(&1, 1)) |> List.to_tuple()
    inside? = &(elem(owners, &1) != nil and (elem(owners, &1) + 1) in numbers)
    whole? = Enum.all?(1..length(kernels)//1, &(&1 in numbers))

    touched =
      for {from, to} <- edges,
          {node, other} <- [{from, to}, {to, from}],
          elem(owners, node) == nil and inside?.(other),
          into: MapSet.new(),
          do: node

    shown? = &(whole? or inside?.(&1) or &1 in touched)

    {for({_node, id} = node <- Enum.with_index(nodes), shown?.(id), do: node),
     for({from, to} = edge <- edges, shown?.(from) and shown?.(to), do: edge)}
  end

  # A label may have a user's keys, and Mermaid reads it as Markdown and HTML, so all but plain text goes by
  # number. It would also break a line inside a shape, and takes any "direction TB" for a command.
  defp mermaid_text(label) do
    plain = "[[:alnum:],\\[\\]]|: |(?<!direction) |(?<=[[:alnum:]])_(?=[[:alnum:]])"

    Regex.replace(~r/(#{plain})|./us, String.replace(label, ", ", ","), fn
      <<code::utf8>>, "" -> "##{code};"
      text, _plain -> text
    end)
  end

  defp dot_text(label) do
    escaped = label |> String.replace("&", "&amp;") |> String.replace(["\\", "\""], &("\\" <> &1))
    ~s("#{escaped}")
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
    def inspect(explanation, opts),
      do: Format.inspected(@for, @for.summary(explanation, opts.limit))
  end
end
