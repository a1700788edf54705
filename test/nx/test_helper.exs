ExCubecl.TestDevices.report_missing_gpu("test/nx")
ExUnit.start(exclude: [:soak])
