%{
  configs: [
    %{
      name: "default",
      files: %{
        included: ~w(mix.exs mix/ lib/ test/ examples/ scripts/ bench/),
        excluded: [~r"/deps/"]
      }
    }
  ]
}
