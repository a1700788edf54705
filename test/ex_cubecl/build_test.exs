defmodule ExCubecl.BuildTest do
  # The PATH is the whole VM's.
  use ExUnit.Case, async: false

  alias ExCubecl.Build.{Files, Target}
  alias Mix.Tasks.Compile

  @moduletag :tmp_dir

  @linux "x86_64-unknown-linux-gnu"
  @alpine "x86_64-unknown-linux-musl"

  describe "cargo" do
    setup %{tmp_dir: folder} do
      path = System.fetch_env!("PATH")
      System.put_env("PATH", folder)
      on_exit(fn -> System.put_env("PATH", path) end)
    end

    test "that is missing gets one sentence" do
      message = ~r/^ExCubecl needs Rust 1\.\d+ or later, .* not on the PATH\.$/
      assert_raise Mix.Error, message, fn -> Compile.ExCubecl.run([]) end
    end

    @tag :unix
    test "that is old does too", %{tmp_dir: folder} do
      program(folder, "cargo", "cargo 1.63.0 (fd9c4297c 2022-07-01)\nhost: #{@linux}")
      assert_raise Mix.Error, ~r/or later, .* is 1\.63\.0\.$/, fn -> Compile.ExCubecl.run([]) end
    end
  end

  describe "a target" do
    test "that is the host needs no options" do
      assert options(@linux, %{"CARGO_BUILD_TARGET" => "", "CROSSCOMPILE" => ""}) == {[], %{}}
    end

    test "with musl links it dynamically, and keeps the user's flags" do
      dynamic = "-Ctarget-feature=-crt-static"

      assert options(@alpine, %{}) ==
               {["--config", ~s(target.#{@alpine}.rustflags=["#{dynamic}"])], %{}}

      for env <- [%{"RUSTFLAGS" => "--cfg  a"}, %{"CARGO_ENCODED_RUSTFLAGS" => "--cfg\x1Fa"}] do
        assert options(@alpine, env) ==
                 {[], %{"CARGO_ENCODED_RUSTFLAGS" => "--cfg\x1Fa\x1F#{dynamic}"}}
      end
    end

    @tag :unix
    test "of Nerves is its compiler's, with its sysroot", %{tmp_dir: folder} do
      gcc = program(folder, "nerves-gcc", "riscv64-nerves-linux-gnu")
      env = %{"CROSSCOMPILE" => Path.join(folder, "nerves"), "NERVES_SDK_SYSROOT" => "/staging"}
      triple = "riscv64gc-unknown-linux-gnu"
      flags = ~s(target.#{triple}.rustflags=["-Clink-arg=--sysroot=/staging"])

      assert options("aarch64-apple-darwin", env) ==
               {["--target", triple, "--config", flags],
                %{"CARGO_TARGET_RISCV64GC_UNKNOWN_LINUX_GNU_LINKER" => gcc}}

      program(folder, "nerves-gcc", "armv7-nerves-linux-gnueabihf")
      assert_raise Mix.Error, ~r/only on 64-bit .* armv7-nerves/, fn -> options(@linux, env) end

      File.rm!(gcc)
      assert_raise Mix.Error, ~r/cannot find .*nerves-gcc/, fn -> options(@linux, env) end
    end

    test "decides the library's name, and whether it is stripped" do
      [linux, mac, windows] =
        for triple <- [@linux, "aarch64-apple-darwin", "x86_64-pc-windows-msvc"],
            do: Target.detect!(@linux, %{"CARGO_BUILD_TARGET" => triple})

      assert {Target.nif_name(mac), Target.stripping(mac)} == {"excubecl_nif.so", []}
      assert Target.nif_name(windows) == "excubecl_nif.dll"

      assert [_config, "profile.release.package.excubecl-nif.strip=true"] =
               Target.stripping(linux)
    end
  end

  # Nothing can be renamed over a folder, as over a loaded library on Windows.
  test "a file that cannot be replaced is moved out of the way", %{tmp_dir: folder} do
    path = Path.join(folder, "library")
    File.mkdir_p!(Path.join(path, "in use"))
    assert Files.replace!(path, "new") == :ok
    assert Files.replace!(path, "new") == :noop
    assert {File.ls!(folder), File.read!(path)} == {["library"], "new"}
  end

  test "our crates are built for speed and macros are not, and cargo strips no shared library" do
    # Only an unstable option shows what cargo makes of the profile.
    arguments = ~w(build --release --package excubecl-nif --quiet --unit-graph -Zunstable-options)
    {graph, 0} = System.cmd("cargo", arguments, env: [{"RUSTC_BOOTSTRAP", "1"}])

    for %{"target" => %{"name" => name, "kind" => [kind]}, "profile" => profile} <-
          :json.decode(graph)["units"] do
      if name =~ ~r/^excubecl_/, do: assert(profile["opt_level"] in ~w(1 2 3), name)
      if kind == "proc-macro", do: assert(profile["opt_level"] == "0", name)
      if kind in ~w(proc-macro cdylib), do: assert(profile["strip"]["resolved"] == "None", name)
    end
  end

  defp options(host, env), do: host |> Target.detect!(env) |> Target.cargo_options(env)

  defp program(folder, name, answer) do
    path = Path.join(folder, name)
    File.write!(path, "#!/bin/sh\necho '#{answer}'\n")
    File.chmod!(path, 0o755)
    path
  end
end
