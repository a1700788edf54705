[
  inputs: ["{mix,.formatter}.exs", "{mix,lib,test,bench,examples,scripts}/**/*.{ex,exs}"],
  locals_without_parens: [defn: 2, defnp: 2, deftransform: 2, deftransformp: 2]
]
