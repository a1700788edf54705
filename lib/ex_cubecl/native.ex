defmodule ExCubecl.Native do
  @moduledoc false
  # The NIF's stubs. Each function moves itself to a dirty scheduler when its work is long, and
  # raises `ExCubecl.Error`. The module loads even if the library does not, so as to say why.

  @compile {:autoload, false}
  @on_load :load

  # Makes Mix rebuild the library when the setting changes.
  _ = Application.compile_env(:ex_cubecl, :gpu, true)

  @functions [
    pin_library: 0,
    gpu_count: 0,
    best_gpu: 0,
    device_info: 1,
    device_open: 1,
    set_threads: 1,
    set_memory_limit: 1,
    stats: 0,
    live_bytes: 0,
    storage_from_binary: 3,
    storage_to_binary: 3,
    storage_copy: 2,
    storage_deallocate: 1,
    storage_info: 1,
    storage_to_pointer: 1,
    storage_from_pointer: 3,
    program_compile: 4,
    program_load: 4,
    program_record: 1,
    program_signature: 1,
    program_explain: 2,
    program_launches: 1,
    profile_everything: 0,
    kernel_names: 0,
    storage_from_numbers: 3,
    buffer_new: 3,
    buffer_info: 1,
    buffer_contents: 1,
    buffer_writer: 1,
    buffer_write: 2,
    buffer_free: 1,
    job_compile: 1,
    job_start: 3,
    command_fence: 0,
    command_progress: 1,
    command_watch: 2,
    pipeline_new: 0,
    pipeline_add: 2,
    pipeline_free: 1,
    file_export: 4,
    file_load: 2,
    state_new: 1,
    state_copy: 1,
    state_read: 2,
    state_lend: 2,
    state_repay: 2,
    state_abandon: 1,
    run_start: 3,
    run_resume: 1,
    run_answer: 2,
    run_abandon: 1
  ]

  for {name, arity} <- @functions do
    def unquote(name)(unquote_splicing(List.duplicate(Macro.var(:_, nil), arity))) do
      :erlang.nif_error(not_loaded())
    end
  end

  @doc "What a function gives, once any worker that it handed its work to has answered."
  @spec await(term()) :: term()
  def await({:waiting, tag}) do
    receive do
      {^tag, %ExCubecl.Error{} = error} -> raise error
      {^tag, outcome} -> outcome
    end
  end

  def await(outcome), do: outcome

  @spec loaded?() :: boolean()
  def loaded?, do: :persistent_term.get(__MODULE__, nil) == :ok

  defp load do
    case :erlang.load_nif(:filename.join(:code.priv_dir(:ex_cubecl), ~c"excubecl_nif"), 0) do
      # Refusing the new code leaves the old, with its library and tensors, in use.
      {:error, {:upgrade, _}} -> :abort
      :ok -> :persistent_term.put(__MODULE__, pin_library())
      failure -> :persistent_term.put(__MODULE__, failure)
    end
  end

  defp not_loaded do
    message = "the native library is not loaded: #{inspect(:persistent_term.get(__MODULE__))}"
    %ExCubecl.Error{reason: :not_loaded, message: message}
  end
end
