# Each target sets up what it needs; scripts/setup.sh says what, and where it goes.

.PHONY: help demo test test-elixir lint bench check-models example record-demo

help:
	@echo 'make demo           compile a transformer block, explain it and time it'
	@echo 'make test           run the Rust, C and Elixir tests'
	@echo 'make test-elixir    run the Elixir tests alone; ARGS go to mix test'
	@echo 'make lint           check formatting, warnings, Clippy, Credo and Dialyzer'
	@echo 'make bench          time programs beside XLA; ONLY="fused matmul" picks classes or names'
	@echo 'make check-models   check real models against independent implementations'
	@echo 'make example NAME=minilm_embeddings ARGS="--device gpu"'
	@echo "make record-demo    record the demo's graph again, after a change to the tracer"

demo:
	@scripts/demo.sh

test:
	@scripts/test.sh all $(ARGS)

test-elixir:
	@scripts/test.sh elixir $(ARGS)

lint:
	@scripts/lint.sh

bench:
	@scripts/bench.sh bench $(ONLY)

check-models:
	@scripts/bench.sh check $(ARGS)

example:
	@scripts/bench.sh example "$(NAME)" $(ARGS)

record-demo:
	@scripts/demo.sh --record
