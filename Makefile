# Each target first installs the tools that it lacks, and says so.

INSTALL := scripts/install.sh cc protoc
VENV := .cache/venv/bin
WITH_TOOLS := PATH="$$PATH:$(CURDIR)/.cache/tools/bin"
TUNED := --release --locked --config benches/tuned.toml

# Python that users run or copy. Tests and their agents are linted, but not type-checked.
PYTHON_SOURCE := $(shell find $(wildcard benches clients examples) -name '*.py' -not -path '*/tests/*')

# Most integration tests wait on other processes, so more of them than cores can run at once.
export RUST_TEST_THREADS ?= 4

.PHONY: build demo test conformance test-upgrade test-cluster test-cluster-tools lint audit bench chaos test-load tune

# Slow to build and fastest to run: optimised as a whole, and guided by what `make tune` recorded.
# RUSTFLAGS or build.rustflags would not be joined with the flags of benches/tuned.toml.
build:
	@$(INSTALL)
	cargo build $(TUNED) --config "target.'cfg(all())'.rustflags=['-Cprofile-use=$(CURDIR)/benches/reach.profdata']"

# A debug build, which is ready in a fraction of the time.
demo:
	@$(INSTALL) curl python3
	cargo build --locked
	@scripts/demo.sh cargo run --locked --quiet --

test:
	@$(INSTALL) curl etcd redis-server redis-7.4 promtool prometheus chromium helm opa grpcurl faketime
	@scripts/install.sh venv venv-mcp1 node-modules
	cargo test --locked

# The official MCP suite, directly and through the mesh.
conformance:
	@$(INSTALL) python3 node-22 node-modules
	cargo build --locked
	PATH="$(CURDIR)/.cache/tools/bin:$$PATH" python3 tests/conformance/run.py target/debug/reach

# Runs the last release beside this build. To use a ready binary: make test-upgrade LAST_REACH_BIN=FILE
LAST_RELEASE := b3cd09b
test-upgrade:
	@$(INSTALL) git etcd redis-server venv
	$(if $(LAST_REACH_BIN),,scripts/build-commit.sh $(LAST_RELEASE))
	LAST_REACH_BIN=$(abspath $(or $(LAST_REACH_BIN),target/$(LAST_RELEASE)/debug/reach)) \
	cargo test --locked --test it -- upgrade:: last_release --include-ignored

# Changes the cluster that you name, as in: make test-cluster CONTEXT=kind-reach [VALUES=FILE]
SUITES ?= mesh stores
test-cluster: test-cluster-tools
	for suite in $(SUITES); do $(WITH_TOOLS) $(VENV)/python tests/cluster/test_$$suite.py || exit; done

test-cluster-tools:
	@scripts/install.sh openssl etcdctl redis-cli helm venv

lint:
	@$(INSTALL) venv cargo-deny
	$(WITH_TOOLS) cargo deny --locked check licenses bans sources
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --no-default-features -- -D warnings
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy --strict --scripts-are-modules $(filter-out examples/payments/%,$(PYTHON_SOURCE))
	@scripts/install.sh venv-mcp1
	$(VENV)/mypy --strict --python-executable .cache/venv-mcp1/bin/python examples/payments

# Fetches RustSec's advisories, so it needs the internet.
audit:
	@scripts/install.sh git cargo-deny
	$(WITH_TOOLS) cargo deny --locked check advisories

# Choose scenarios and options as in: make bench BENCH="pair bodies --rounds 9"
bench: build
	@scripts/install.sh python3 openssl etcd redis-server haproxy nginx h2load node venv-bench
	python3 -m benches $(BENCH)

# Runs the release build, or another binary as in: make chaos REACH_BIN=target/debug/reach
CHAOS_CALLS ?= 10000
CHAOS_RATE ?= 200
CHAOS_WORK_MS ?= 5
CHAOS_SEED ?= 1
CHAOS_FLOOR ?= 99.9
chaos: $(if $(REACH_BIN),,build)
	@$(INSTALL) etcd redis-server venv
	REACH_BIN=$(abspath $(or $(REACH_BIN),target/release/reach)) CHAOS_CALLS=$(CHAOS_CALLS) \
	CHAOS_RATE=$(CHAOS_RATE) CHAOS_WORK_MS=$(CHAOS_WORK_MS) CHAOS_SEED=$(CHAOS_SEED) CHAOS_FLOOR=$(CHAOS_FLOOR) \
	cargo test --locked --test it -- chaos:: --nocapture --test-threads 1

# Heavy traffic beside bystanders. It takes REACH_BIN as `make chaos` does.
test-load: $(if $(REACH_BIN),,build)
	@scripts/install.sh python3 openssl etcd redis-server redis-cli h2load node
	python3 -m benches crowd --binary $(or $(REACH_BIN),target/release/reach)

# Records the profile of `make build` again, after a change of toolchain, of dependencies, or of
# the code that every call runs. The binary that counts need not be fast, so its link is not optimised.
tune:
	@$(INSTALL) python3 openssl etcd redis-server haproxy h2load llvm-profdata
	RUSTFLAGS=-Cprofile-generate=$(CURDIR)/target/profiles cargo rustc $(TUNED) --bin reach -- -Copt-level=0
	PATH="$(CURDIR)/.cache/tools/bin:$$PATH" python3 -m benches.train target/release/reach
	$(MAKE) build
