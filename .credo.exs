%{
  configs: [
    %{
      name: "default",
      files: %{
        included: ~w(mix.exs lib/ test/ examples/ scripts/ bench/),
        excluded: [~r"/deps/"]
      }
    }
  ]
}
