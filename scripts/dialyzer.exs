# Runs Dialyzer on lib/, keeping a table of its dependencies' types in the given folder.
[cache] = System.argv()
Enum.each([:dialyzer, :syntax_tools], &Mix.ensure_application!/1)
Application.load(:ex_cubecl)

folders =
  for app <- Enum.uniq([:erts, :mix, :complex] ++ Application.spec(:ex_cubecl, :applications)),
      folder = :code.lib_dir(app),
      is_list(folder),
      do: folder ++ ~c"/ebin"

table = ~c"#{cache}/dialyzer-#{:erlang.phash2({System.version(), folders})}.plt"

unless File.exists?(table) do
  IO.puts("Building #{table}, once")
  :dialyzer.run(analysis_type: :plt_build, output_plt: table, files_rec: folders)
end

warnings = :dialyzer.run(plts: [table], files_rec: [to_charlist(Mix.Project.compile_path())])
Enum.each(warnings, &IO.write(:dialyzer.format_warning(&1, filename_opt: :fullpath)))
if warnings != [], do: exit({:shutdown, 1})
