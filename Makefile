# Each target sets up what it needs; scripts/setup.sh says what, and where it goes.

.PHONY: soak help demo test test-elixir test-gpu test-install lint docs bench check-models example record-demo
.PHONY: test-c library android xcframework header cli kit bench-export bench-gpu-host check-chat cross fuzz

help:
	@echo 'make demo           compile a transformer block, explain it and time it'
	@echo 'make test           run the Rust, C and Elixir tests'
	@echo 'make test-elixir    run the Elixir tests alone; ARGS go to mix test'
	@echo 'make test-gpu       run the GPU tests with other limits and drivers, and under the validation layer'
	@echo 'make test-install   install it from git, from its package, in a release and in a script'
	@echo 'make soak           run the long production tests; ONLY=mixed MINUTES=5 for a short mixed run'
	@echo 'make lint           check formatting, warnings, Clippy, Credo, ExDoc and Dialyzer'
	@echo 'make docs           build the documentation in doc'
	@echo 'make bench          time programs beside XLA; ONLY="fused matmul" picks classes or names'
	@echo 'make check-models   check real models against independent implementations'
	@echo 'make example NAME=minilm_embeddings ARGS="--device gpu"'
	@echo "make record-demo    record the demo's graph again, after a change to the tracer"
	@echo 'make library        build the C library in _build/c; FEATURES="jit gpu" adds those'
	@echo 'make android        build the Android libraries; takes FEATURES'
	@echo "make xcframework    build the Swift package's framework; takes FEATURES"
	@echo 'make header         generate ex_cubecl.h again'
	@echo 'make test-c         run the C and JNI tests alone; LIBRARY names a static library to test'
	@echo 'make cli            build the excubecl command in _build'
	@echo 'make kit            put excubecl, recorded programs and an XLA timing script in _build/kit; takes ONLY'
	@echo 'make bench-export   time exported models from C beside jit and ONNX Runtime'
	@echo 'make check-chat     hold the exported chat model, from C and on Arm, to jit'
	@echo 'make bench-gpu-host count and time what the host does for a GPU, on MiniLM and SmolLM2'
	@echo 'make cross          build and test for other systems; ONLY="arm ios" picks steps'
	@echo 'make fuzz           fuzz the loader of exported files; takes MINUTES'

demo:
	@scripts/demo.sh

test:
	@scripts/test.sh all $(ARGS)

test-elixir:
	@scripts/test.sh elixir $(ARGS)

test-gpu:
	@scripts/test_gpu.sh

test-install:
	@scripts/test_install.sh

soak:
	@scripts/soak.sh $(ONLY)

lint:
	@scripts/lint.sh

docs:
	@scripts/docs.sh

bench:
	@scripts/bench.sh bench $(ONLY)

check-models:
	@scripts/bench.sh check $(ARGS)

example:
	@scripts/example.sh "$(NAME)" $(ARGS)

record-demo:
	@scripts/demo.sh --record

library:
	@scripts/library.sh c "$(FEATURES)"

android xcframework:
	@scripts/library.sh $@ "$(FEATURES)"

header:
	@bash -c 'source scripts/setup.sh && need_rust && EXCUBECL_UPDATE=1 cargo test -q --manifest-path native/ffi/header/Cargo.toml'

test-c:
	@scripts/test_c.sh $(LIBRARY)

cli:
	@scripts/cli.sh

kit: cli
	@scripts/bench.sh kit $(ONLY)

bench-export:
	@scripts/bench.sh export

check-chat:
	@scripts/check_chat.sh

bench-gpu-host:
	@scripts/bench.sh gpu-host

cross:
	@scripts/cross.sh $(ONLY)

fuzz:
	@scripts/fuzz.sh $(MINUTES)
