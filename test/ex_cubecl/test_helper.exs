ExCubecl.TestDevices.report_missing_gpu("test/ex_cubecl")
ExUnit.start(exclude: [:soak | ExCubecl.TestSystem.excluded_tags()])
