defmodule ExCubecl.Quantizer do
  @moduledoc false
  # `ExCubecl.quantize/2`: finds the matrices of a container, and chooses the form of each.

  import ExCubecl.Outcome, only: [expected!: 2, options!: 1]

  alias ExCubecl.{Backend, Device, Program, Quantized, Storage}
  alias ExCubecl.Defn.Tracer
  alias Nx.Tensor, as: T

  # A smaller matrix would be mostly padding, or gain nothing.
  @min_side 32
  @min_size 4096

  # No dense layer in use narrows its input this much.
  @table_ratio 8
  @table_names ~r/embedding$|embeddings?\.\w+_embeddings?$|embed_tokens|shared$|wte$|wpe$|lm_head$|language_modeling_head\.output$/

  # Bumblebee cuts these up as it loads them, or finds them in either order.
  @fused_names ~r/(c_attn|c_fc|c_proj|query_key_value|qkv|qkv_proj|gate_up_proj)$/

  @spec quantize(container, keyword()) :: container when container: term()
  def quantize(container, opts) do
    opts = Keyword.validate!(options!(opts), [:bits, :axis])
    unless opts[:bits] in [4, 8], do: expected!(":bits to be 4 or 8", opts[:bits])
    unless opts[:axis] in [nil, 0, 1], do: expected!(":axis to be 0 or 1", opts[:axis])

    unless is_map(container) or is_list(container) or is_tuple(container),
      do: expected!("a tensor or a container of tensors", container)

    {quantized, _seen} = visit(container, [], opts, %{})
    quantized
  end

  # `path` is the keys so far, innermost first, and `seen` has the tables, which are often tied.
  defp visit(%T{} = tensor, path, opts, seen),
    do: replace(tensor, tensor, fn -> tensor end, choose(tensor, path, opts), seen)

  defp visit(%_{} = struct, path, opts, seen) do
    cond do
      Nx.Container.impl_for(struct) ->
        Nx.Container.traverse(struct, seen, &visit(&1, path, opts, &2))

      lazy = lazy_tensor(struct) ->
        {template, load} = lazy
        replace(struct, template, load, choose(template, path, opts), seen)

      true ->
        {struct, seen}
    end
  end

  defp visit(%{} = map, path, opts, seen) do
    {pairs, seen} =
      Enum.map_reduce(map, seen, fn {key, value}, seen ->
        {value, seen} = visit(value, [key | path], opts, seen)
        {{key, value}, seen}
      end)

    {Map.new(pairs), seen}
  end

  defp visit(list, path, opts, seen) when is_list(list),
    do: Enum.map_reduce(list, seen, &visit(&1, path, opts, &2))

  defp visit(tuple, path, opts, seen) when is_tuple(tuple) do
    {items, seen} = visit(Tuple.to_list(tuple), path, opts, seen)
    {List.to_tuple(items), seen}
  end

  defp visit(other, _path, _opts, seen), do: {other, seen}

  # The template and the loader of a tensor that is still in its file.
  defp lazy_tensor(struct) do
    if Nx.LazyContainer.impl_for(struct) != Nx.LazyContainer.Any do
      case Nx.LazyContainer.traverse(struct, nil, &{&1, {&1, &2, &3}}) do
        {%T{}, {template, load, nil}} -> {template, load}
        _several -> nil
      end
    end
  end

  # The form for a tensor, and whether it is a vocabulary table, unless it stays as it is.
  defp choose(%T{data: %{quantized: form}}, _path, _opts) when form != nil, do: nil

  defp choose(%T{shape: {rows, columns}, vectorized_axes: []} = tensor, path, opts)
       when rows >= @min_side and columns >= @min_side and rows * columns >= @min_size do
    cond do
      tensor.type not in Quantized.types() -> nil
      opts[:axis] -> {Quantized.new(tensor, opts[:bits], opts[:axis]), false}
      true -> choose_by_name(tensor, name(path), opts[:bits])
    end
  end

  defp choose(_tensor, _path, _opts), do: nil

  defp choose_by_name(%T{shape: {rows, columns}} = tensor, name, bits) do
    {layer, torch?} = {Path.rootname(name), String.ends_with?(name, ".weight")}
    tall? = rows >= @table_ratio * columns and rows >= 8192

    cond do
      layer =~ @table_names -> {Quantized.new(tensor, 8, 1), true}
      torch? and layer =~ @fused_names -> nil
      torch? or tall? -> {Quantized.new(tensor, bits, 1), false}
      true -> {Quantized.new(tensor, bits, 0), false}
    end
  end

  defp name(path),
    do: path |> Enum.reverse() |> Enum.filter(&(is_binary(&1) or is_atom(&1))) |> Enum.join(".")

  defp replace(original, _template, _load, nil, seen), do: {original, seen}

  defp replace(original, template, load, {form, table?}, seen) do
    tensor = Nx.with_default_backend(Nx.BinaryBackend, load)

    if codable?(tensor) do
      {words, seen} = tensor |> encode(form) |> unless_seen(table?, seen)
      device = device(tensor)
      data = %Backend{ref: Storage.copy(words, device), device: device, quantized: form}
      # Whatever was read from a file goes before the next one comes.
      if original != tensor, do: :erlang.garbage_collect()
      {%{template | data: data}, seen}
    else
      {original, seen}
    end
  end

  # A block has no code for a NaN or an infinity, and its largest value may grow a little.
  defp codable?(%T{data: %module{}} = tensor) when module in [Nx.Defn.Expr, Nx.TemplateBackend],
    do: expected!("tensors with data to quantise, outside defn", tensor)

  defp codable?(tensor) do
    limit = if tensor.type == {:f, 16}, do: 5.0e4, else: 1.0e38
    opts = [compiler: ExCubecl, device: :cpu, on_conflict: :force]

    largest =
      Nx.to_number(Nx.Defn.jit_apply(&Nx.reduce_max(Nx.abs(&1)), [borrowed(tensor)], opts))

    is_float(largest) and largest < limit
  end

  defp borrowed(tensor), do: ExCubecl.Versions.keep(tensor)

  defp encode(tensor, form) do
    words = {{:u, 32}, {Quantized.word_count(form)}}
    trace = Tracer.single({:quantize, form}, [{tensor.type, tensor.shape}], [words])
    [words] = Program.run(Program.compile(trace, :cpu, true), [Backend.argument(tensor)])
    words
  end

  defp unless_seen(words, false, seen), do: {words, seen}

  defp unless_seen(words, true, seen) do
    digest = :crypto.hash(:sha256, Storage.to_binary(words))
    seen = Map.put_new(seen, digest, words)
    {seen[digest], seen}
  end

  defp device(%T{data: %Backend{ref: ref, device: device}}) when node(ref) == node(), do: device

  defp device(_tensor) do
    case Nx.default_backend() do
      {Backend, opts} -> Device.resolve(opts)
      _other -> Device.resolve([])
    end
  end
end
