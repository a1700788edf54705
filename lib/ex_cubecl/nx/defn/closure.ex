defmodule ExCubecl.Defn.Closure do
  @moduledoc false
  # Looks inside a function: at what Nx wrapped in it, its name and what it captures.
  #
  # Nx has no interface for this, so the tests hold it to each version. A wrapper that is not recognised
  # passes for a plain function.

  @typedoc """
  What `Nx.Defn.jit/2` and `Nx.Defn.compile/3` give, and what Nx hands a compiler once it has bound the
  arguments that are not tensors. Those are listed with `nil` for each of the others.
  """
  @type wrapper ::
          {:jitted, function(), keyword()}
          | {:compiled, function()}
          | {:bound, function(), list()}

  @spec unwrap(function()) :: wrapper() | nil
  def unwrap(fun) do
    with {Nx.Defn.Compiler, "-fun/" <> _, [callback]} when is_function(callback) <- parts(fun),
         {module, name, env} = parts(callback),
         {[inner], rest} <- Enum.split_with(env, &is_function/1) do
      case {module, name, rest} do
        {Nx.Defn, "-jit/" <> _, [opts]} -> {:jitted, inner, opts}
        {Nx.Defn, "-compile/" <> _, _templates} -> {:compiled, inner}
        {Nx.Defn.Compiler, "-to_lazy_params/" <> _, [bound]} -> {:bound, inner, bound}
        _other -> nil
      end
    else
      _plain -> nil
    end
  end

  @doc "The function under all of Nx's wrappers."
  @spec innermost(function()) :: function()
  def innermost(fun) do
    case unwrap(fun) do
      {_wrapper, inner, _with} -> innermost(inner)
      _plain -> fun
    end
  end

  @doc "Such as `MyApp.Model.predict/2`, or `anonymous fn/1 in MyApp.run/0`."
  @spec name(function()) :: String.t()
  def name(fun) do
    fun = innermost(fun)
    {:arity, arity} = Function.info(fun, :arity)
    {module, name, env} = parts(fun)

    case {evaluated(fun), name} do
      {{_bindings, [clause | _]}, _name} ->
        "anonymous fn/#{arity} on line #{:erl_anno.line(elem(clause, 1))}"

      {nil, "__defn:" <> defn} ->
        "#{inspect(module)}.#{String.replace_suffix(defn, "__", "")}/#{arity}"

      {nil, "-__FILE__/" <> _} ->
        "anonymous fn/#{arity} in a script"

      {nil, "-grad/" <> _} when module == Nx.Defn ->
        gradient(env)

      {nil, "-value_and_grad/" <> _} when module == Nx.Defn ->
        gradient(env)

      {nil, name} ->
        Exception.format_mfa(module, String.to_existing_atom(name), arity)
    end
  end

  @doc "The module that its code is in, and whether it is a `defn` that was called directly."
  @spec origin(function()) :: {module(), defn? :: boolean()}
  def origin(fun) do
    {module, name, _env} = parts(innermost(fun))
    {module, String.starts_with?(name, "__defn:")}
  end

  @doc "The same for every closure of one version of a piece of code, over the same functions."
  @spec code(function()) :: term()
  def code(fun), do: code(fun, 2)

  @doc "The values that it captures, with any arguments that Nx has bound."
  @spec captured(function()) :: list()
  def captured(fun) do
    case {unwrap(fun), evaluated(fun)} do
      {{:bound, inner, bound}, nil} -> Enum.reject(bound, &is_nil/1) ++ captured(inner)
      {{:jitted, inner, _opts}, nil} -> captured(inner)
      {_plain, {bindings, _clauses}} -> Map.values(bindings)
      {_plain, nil} -> elem(parts(fun), 2)
    end
  end

  @doc "The position in the call of each of so many traced arguments."
  @spec positions(function(), non_neg_integer()) :: [non_neg_integer()]
  def positions(fun, count) do
    case unwrap(fun) do
      {:bound, _inner, bound} -> for {nil, position} <- Enum.with_index(bound), do: position
      _other -> Enum.to_list(0..(count - 1)//1)
    end
  end

  defp gradient([fun | _others]) when is_function(fun), do: "the gradient of #{name(fun)}"
  defp gradient(_unrecognised), do: "a gradient"

  defp code(fun, depth) do
    inner = innermost(fun)
    {module, name, _env} = parts(inner)
    clauses = with {_bindings, clauses} <- evaluated(inner), do: :erlang.phash2(clauses)

    over =
      for value <- captured(fun), depth > 0 and is_function(value), do: code(value, depth - 1)

    {module, name, Function.info(inner, :arity), Function.info(inner, :new_uniq), clauses, over}
  end

  # The name is an empty list if the function's code is not loaded.
  defp parts(fun) do
    info = Function.info(fun)
    {info[:module], to_string(info[:name]), info[:env]}
  end

  # A function that was typed into IEx or a notebook carries its own code.
  defp evaluated(fun) do
    with {:erl_eval, _name, [state]} when is_tuple(state) <- parts(fun),
         state = Tuple.to_list(state),
         %{} = bindings <- Enum.find(state, &is_map/1),
         [_ | _] = clauses <- Enum.find(state, &match?([{:clause, _, _, _, _} | _], &1)) do
      {bindings, clauses}
    else
      _compiled -> nil
    end
  end
end
