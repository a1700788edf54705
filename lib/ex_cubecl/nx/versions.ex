defmodule ExCubecl.Versions do
  @moduledoc false
  # All that differs between the versions of Nx from 0.12 on.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T

  @typedoc "Data to show, the name of the hook if it has one, and the function to use by default."
  @type hook :: {Nx.Container.t(), atom() | nil, (term() -> term()) | nil}

  @doc """
  What a node that is there for its side effect means, or `nil` for any other node.

    * `{:through, hook}` fires the hook and gives its data
    * `{:beside, hook, data}` computes the data, fires the hook and gives the data
    * `{:fire, hooks}` fires each in turn
    * `{:after, token, data}` computes the token and then gives the data
  """
  @spec effect(struct()) ::
          {:through, hook()}
          | {:beside, hook(), Nx.Container.t()}
          | {:fire, [hook()]}
          | {:after, T.t(), T.t()}
          | nil
  # Some builds of Nx 0.13 name the node `:hook`, and keep tokens as a kind of hook.
  def effect(%Expr{op: op, args: [data, spec | _]}) when op in [:io_call, :hook] do
    case spec do
      {:token_hook, shown, spec} -> {:beside, hook(shown, spec), data}
      spec -> {:through, hook(data, spec)}
    end
  end

  # Nx 0.12 gathers hooks in a token, newest first.
  def effect(%Expr{op: :token, args: [token]}),
    do: {:fire, for(hook <- Enum.reverse(token.hooks), do: {hook.expr, hook.name, hook.callback})}

  def effect(%Expr{op: :attach_token, args: [token, data]}), do: {:after, token, data}
  def effect(%Expr{}), do: nil

  defp hook(data, {:fn, fun}), do: {data, nil, fun}
  defp hook(data, {:named, name, default}), do: {data, name, default}

  @doc "Whether the tensor is marked for donation, which came after Nx 0.13."
  @spec donatable?(T.t(struct())) :: boolean()
  def donatable?(tensor), do: Map.get(tensor, :donatable?, false)

  @doc "The tensor without its data or its mark for donation."
  @spec template(T.t(struct())) :: T.t(struct())
  def template(tensor), do: keep(%{tensor | data: %Nx.TemplateBackend{}})

  @doc "The tensor without its mark for donation."
  @spec keep(T.t(struct())) :: T.t(struct())
  def keep(tensor), do: Map.replace(tensor, :donatable?, false)
end
