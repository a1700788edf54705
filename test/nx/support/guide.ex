defmodule ExCubecl.Test.Guide do
  @moduledoc "Runs the fenced code of a guide or a notebook, whose matches are its assertions."

  import ExUnit.Callbacks

  @typedoc "Code, and the line that it starts on."
  @type block :: {String.t(), pos_integer()}

  @spec blocks(Path.t(), String.t()) :: [block()]
  def blocks(path, language) do
    text = File.read!(path)

    for [_fenced, {start, size}] <-
          Regex.scan(~r/^```#{language}\n(.*?)^```$/ms, text, return: :index) do
      {binary_part(text, start, size), length(String.split(binary_part(text, 0, start), "\n"))}
    end
  end

  @doc "Runs the blocks in order, with shared variables, in `folder`. That is the whole VM's meanwhile."
  @spec run([block()], Path.t(), Path.t()) :: :ok
  def run(blocks, path, folder) do
    file = Path.expand(path)
    scope = {[], Code.env_for_eval(file: file)}

    File.cd!(folder, fn ->
      for {code, line} <- blocks, reduce: scope do
        scope -> evaluate(Code.string_to_quoted!(code, file: file, line: line), scope)
      end
    end)

    :ok
  end

  # `make test-install` is what tries the ways of installing.
  defp evaluate({:def, _, [{:deps, _, _} | _]}, scope), do: scope
  defp evaluate({{:., _, [{:__aliases__, _, [:Mix]}, :install]}, _, _}, scope), do: scope

  defp evaluate({:config, _, _} = config, scope) do
    for {app, settings} <-
          Config.Reader.eval!("config.exs", "import Config\n#{Macro.to_string(config)}"),
        {key, value} <- settings do
      former = Application.fetch_env!(app, key)
      on_exit(fn -> Application.put_env(app, key, former) end)
      Application.put_env(app, key, value)
    end

    scope
  end

  defp evaluate(code, {binding, env}) do
    {_value, binding, env} = Code.eval_quoted_with_env(code, binding, env)
    {binding, env}
  end
end
