ExCubecl.TestDevices.report_missing_gpu("test/nx")

# Many tests compile one function for many shapes.
Application.put_env(:ex_cubecl, :recompile_warning, false)

ExUnit.start(exclude: [:soak | ExCubecl.TestSystem.excluded_tags()])
