defmodule ExCubecl.Defn.Tracer do
  @moduledoc false
  # Flattens an expression into the term that the native frontend lowers: nodes in the order of their
  # operands, whose results are numbered as they come.
  #
  # Each node is visited once per closed scope, so sharing survives. Branches share their parent's
  # scope; the frontend decides which branch each node belongs to.

  alias ExCubecl.Defn.{Callbacks, Twins}
  alias ExCubecl.{Elements, Format, Ops, Versions}
  alias Nx.Defn.{Composite, Expr}
  alias Nx.Tensor, as: T

  @typedoc "The input types, the nodes and the results."
  @type trace :: {[Elements.tensor_type()], [tuple()], [non_neg_integer()]}

  @typedoc """
  `:positions` gives the argument that each input is, `:output` is the result with templates for
  tensors, and `:callbacks` holds each callback at its number. `:layers` has the value that each Axon
  layer gives, with the layer's kind.
  """
  @type traced :: %{
          trace: trace(),
          positions: [non_neg_integer()],
          output: Nx.Container.t(),
          callbacks: tuple(),
          layers: [{non_neg_integer(), String.t()}]
        }

  # `scope` is `:function`, `:body` in a loop or fold, or the arguments of an inlined block.
  # `twinned` gathers the blocks that may have twins, and `originals` has them in a second pass.
  defstruct [
    :hooks,
    :inputs,
    :block,
    scope: :function,
    memo: %{},
    nodes: [],
    count: 0,
    callbacks: %{},
    layers: [],
    twinned: [],
    originals: []
  ]

  @doc """
  Traces `fun` on the parameters `vars`.

  Named hooks with no default are left out unless `:hooks` lists them. The inputs are the arguments
  that are read, or with `all_inputs: true` every one in order. `:block` takes a block's struct,
  arguments and default expression, and gives its op in place of `ExCubecl.Ops.block/2`.
  """
  @spec trace(([term()] -> term()), [term()], keyword()) :: traced()
  def trace(fun, vars, opts) do
    expr = fun.(vars)
    given = if opts[:all_inputs], do: Composite.flatten_list(vars), else: []
    inputs = given |> Enum.with_index(&{&2, {&2, Elements.tensor_type(&1)}}) |> Map.new()
    block = opts[:block] || fn struct, args, _default -> Ops.block(struct, args) end
    state = %__MODULE__{hooks: opts[:hooks] || [], inputs: inputs, block: block}
    {results, state} = values_without_twins(expr, state)

    {positions, types} =
      state.inputs
      |> Enum.sort_by(fn {_position, {index, _type}} -> index end)
      |> Enum.map(fn {position, {_index, type}} -> {position, type} end)
      |> Enum.unzip()

    %{
      trace: {types, Enum.reverse(state.nodes), results},
      positions: positions,
      output: template(expr),
      callbacks: state.callbacks |> Enum.sort() |> Enum.map(&elem(&1, 1)) |> List.to_tuple(),
      layers: Enum.reverse(state.layers)
    }
  end

  @doc "The trace of one op on inputs, each given as its type and shape."
  @spec single(Ops.op(), [{Nx.Type.t(), tuple()}], [{Nx.Type.t(), tuple()}]) :: trace()
  def single(op, inputs, outputs) do
    [inputs, outputs] =
      for types <- [inputs, outputs], do: Enum.map(types, &Elements.tensor_type/1)

    parameters = Enum.with_index(inputs, &{{:parameter, &2}, [], [&1]})
    node = {op, numbers(0, inputs), outputs}
    {inputs, parameters ++ [node], numbers(length(inputs), outputs)}
  end

  # A twin may come before its block.
  defp values_without_twins(expr, state) do
    case values(expr, state) do
      {_results, %{twinned: []}} = traced -> traced
      {_results, %{twinned: blocks}} -> values(expr, %{state | originals: blocks})
    end
  end

  defp values(container, state), do: value_list(Composite.flatten_list([container]), state)
  defp value_list(tensors, state), do: Enum.map_reduce(tensors, state, &value/2)

  # The number of a tensor's value, or a tuple of them for a tuple node.
  defp value(%T{data: %Expr{op: :constant, args: [number]}} = tensor, state),
    do: constant(number, tensor.type, Elements.shape(tensor), state)

  defp value(%T{data: %Expr{id: id, op: op, args: args}} = tensor, state) do
    case state.memo do
      %{^id => value} ->
        {value, state}

      %{} ->
        {value, state} = from_original(tensor, state) || visit(op, args, tensor, state)
        {value, %{state | memo: Map.put(state.memo, id, value)}}
    end
  end

  defp value(index, state) when is_integer(index), do: constant(index, {:s, 64}, {}, state)

  defp value(tuple, state) when is_tuple(tuple) do
    {values, state} = value_list(Tuple.to_list(tuple), state)
    {List.to_tuple(values), state}
  end

  defp value(other, state), do: value(Expr.tensor(other), state)

  defp from_original(tensor, state) do
    with {block, index} <- Twins.find(state.originals, tensor) do
      {results, state} = value(block, state)
      emit(:reshape, [elem(results, index)], tensor, state)
    end
  end

  defp visit(:parameter, [position], _tensor, %{scope: arguments} = state)
       when is_tuple(arguments),
       do: {elem(arguments, position), state}

  defp visit(:parameter, [position], tensor, %{scope: :body} = state),
    do: emit({:parameter, position}, [], tensor, state)

  defp visit(:parameter, [position], tensor, %{inputs: inputs} = state) do
    inputs = Map.put_new(inputs, position, {map_size(inputs), Elements.tensor_type(tensor)})
    emit({:parameter, elem(inputs[position], 0)}, [], tensor, %{state | inputs: inputs})
  end

  defp visit(:tensor, [literal], tensor, state) do
    bytes = Elements.to_stored(Nx.to_binary(literal), literal.type)
    emit({:literal, bytes}, [], tensor, state)
  end

  defp visit(:metadata, [%T{} = expr, %{axon_layer: layer}], _tensor, state)
       when is_atom(layer) do
    with {value, state} when is_integer(value) <- value(expr, state),
         do: {value, %{state | layers: [{value, Format.one_line("#{layer}")} | state.layers]}}
  end

  defp visit(:metadata, [expr, _metadata], _tensor, state), do: value(expr, state)

  defp visit(:elem, [tuple, index], _tensor, state) do
    {values, state} = value(tuple, state)
    {elem(values, index), state}
  end

  defp visit(:cond, [clauses, last], tensor, state) do
    {results, state} = branches(clauses, last, state)
    {group(results, tensor), state}
  end

  defp visit(:while, [initial, _parameters, condition, body], tensor, state) do
    {operands, state} = values(initial, state)
    {condition, state} = closed(state, :body, &value(condition, &1))
    {next, state} = closed(state, :body, &values(body, &1))
    {results, state} = emit_all({:while, condition, next}, operands, initial, state)
    {group(results, tensor), state}
  end

  defp visit(:reduce, [operand, initial, opts, fun], tensor, state),
    do: fold(:fold, Ops.axes(operand, opts), [operand, initial], fun, tensor, state)

  defp visit(:window_reduce, [operand, initial, sizes, opts, fun], tensor, state),
    do: fold(:window_fold, Ops.window(sizes, opts), [operand, initial], fun, tensor, state)

  defp visit(:block, [struct, args, default, _fun], tensor, state) do
    {operands, state} = value_list(Enum.take_while(args, &(not is_list(&1))), state)

    if op = state.block.(struct, args, default) do
      state =
        if Twins.possible?(struct), do: update_in(state.twinned, &[tensor | &1]), else: state

      {results, state} = emit_all(op, operands, default, state)
      {group(results, tensor), state}
    else
      closed(state, List.to_tuple(operands), &value(default, &1))
    end
  end

  defp visit(:runtime_call, [data, fun, output, opts], tensor, state) do
    {operands, state} = values(data, state)
    {id, state} = register({:call, template(data), fun, opts, output}, state)
    {results, state} = emit_all({:call, id, "runtime_call"}, operands, output, state)
    {group(results, tensor), state}
  end

  defp visit(name, args, tensor, state) do
    case Versions.effect(tensor.data) do
      nil ->
        {op, operands} = Ops.callback(name, args)
        {operands, state} = value_list(operands, state)
        emit(op, operands, tensor, state)

      effect ->
        effect(effect, tensor, state)
    end
  end

  defp effect({:through, hook}, tensor, state) do
    {results, state} = fire(hook, state)
    {group(results, tensor), state}
  end

  defp effect({:fire, hooks}, _tensor, state) do
    {results, state} = Enum.flat_map_reduce(hooks, state, &fire/2)
    {List.to_tuple(results), state}
  end

  defp effect({:after, token, data}, tensor, state) do
    {[awaited, operand], state} = value_list([token, data], state)
    emit(:after, [operand | Tuple.to_list(awaited)], tensor, state)
  end

  defp effect({:beside, hook, data}, tensor, state) do
    {operands, state} = values(data, state)
    {awaited, state} = fire(hook, state)
    {results, state} = emit_all(:after, operands ++ awaited, data, state)
    {group(results, tensor), state}
  end

  defp fire({data, name, default}, state) do
    {operands, state} = values(data, state)

    if default || name in state.hooks do
      {id, state} = register({:show, template(data), name, default}, state)
      emit_all({:show, id, Atom.to_string(name || :io_call)}, operands, data, state)
    else
      {operands, state}
    end
  end

  defp branches([], last, state), do: values(last, state)

  defp branches([{predicate, body} | clauses], last, state) do
    {predicate, state} = value(predicate, state)
    {then, state} = values(body, state)
    {otherwise, state} = branches(clauses, last, state)
    emit_all({:cond, then, otherwise}, [predicate], last, state)
  end

  defp fold(op, axes, operands, %T{data: %Expr{args: [_parameters, body, _mfa]}}, tensor, state) do
    {operands, state} = value_list(operands, state)
    {result, state} = closed(state, :body, &value(body, &1))

    unless is_integer(result) do
      raise ArgumentError, "expected the function of a reduction to give one scalar, got a tuple"
    end

    emit({op, axes, result}, operands, tensor, state)
  end

  # The same node may be in several closed scopes, with a different value in each.
  defp closed(state, scope, trace) do
    {result, inner} = trace.(%{state | scope: scope, memo: %{}})
    {result, %{inner | scope: state.scope, memo: state.memo}}
  end

  @spec register(Callbacks.callback(), %__MODULE__{}) :: {non_neg_integer(), %__MODULE__{}}
  defp register(callback, %{callbacks: callbacks} = state) do
    id = map_size(callbacks)
    {id, %{state | callbacks: Map.put(callbacks, id, callback)}}
  end

  defp constant(number, type, shape, state) do
    bytes = number |> Elements.as_constant(type) |> Elements.encode(Elements.widest(type))
    emit({:constant, bytes}, [], {type, shape}, state)
  end

  defp emit(op, operands, like, %{nodes: nodes, count: count} = state) do
    node = {op, operands, [Elements.tensor_type(like)]}
    {count, %{state | nodes: [node | nodes], count: count + 1}}
  end

  defp emit_all(op, operands, like, %{nodes: nodes, count: count} = state) do
    types =
      for leaf <- Composite.flatten_list([like]), do: Elements.tensor_type(Nx.to_tensor(leaf))

    state = %{state | nodes: [{op, operands, types} | nodes], count: count + length(types)}
    {numbers(count, types), state}
  end

  defp numbers(first, items), do: Enum.with_index(items, fn _item, index -> first + index end)

  defp group(values, %T{type: {:tuple, _size}}), do: List.to_tuple(values)
  defp group([value], _tensor), do: value

  defp template(container),
    do: Composite.traverse(container, &Versions.template(Nx.to_tensor(&1)))
end
