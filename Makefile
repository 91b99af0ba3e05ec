RUN := scripts/with-tools
# Every Cargo command uses the same packages and profile, so that the AWS SDK crates are compiled only once.
CARGO_FLAGS := --release --workspace --locked
BUILT := $(or $(CARGO_TARGET_DIR),target)/release

PREVIOUS_RELEASE := c7f0213

TEST_THREADS := $(shell echo $$(($$(nproc) + 2)))

.PHONY: build dev dist tools test test-binaries test-deployment test-dashboard test-monitoring test-upgrade lint bench

build:
	@scripts/install build
	$(RUN) cargo build $(CARGO_FLAGS)
	@[ "$(BUILT)/drystone" -ef target/release/drystone ] || install -D "$(BUILT)/drystone" target/release/drystone

# Pass flags in ARGS: make dev ARGS="--hosts 6"
dev: build
	@exec target/release/drystone dev $(ARGS)

dist: build
	@scripts/install dist
	scripts/dist "$(BUILT)/drystone" target/dist

# Most tests wait on timers and I/O, so they run concurrently with the compiler and with each other.
test: tools build
	@$(MAKE) --no-print-directory --jobs=2 --output-sync=target --old-file=tools --old-file=build \
		test-deployment lint test-binaries test-dashboard test-monitoring
	$(RUN) scripts/with-localstack cargo test $(CARGO_FLAGS) --offline --no-fail-fast -- --test-threads=$(TEST_THREADS)

tools:
	@scripts/install test

test-binaries: tools
	$(RUN) cargo test $(CARGO_FLAGS) --no-run

# Tests the Terraform module and the package.
test-deployment: tools build
	scripts/test-deployment "$(BUILT)/drystone"

test-dashboard test-monitoring: tools
	$(RUN) scripts/$@

# Not part of `test`, because it compiles the previous release, and needs the git history.
test-upgrade: build
	binary=$$($(RUN) scripts/build-release $(PREVIOUS_RELEASE)) && DRYSTONE_PREVIOUS_BINARY=$$binary \
		$(RUN) cargo test $(CARGO_FLAGS) --test cluster -- --ignored upgrade::

lint: tools
	$(RUN) cargo fmt --all --check
	$(RUN) shellcheck --external-sources .ci/run $(filter-out scripts/requirements,$(wildcard scripts/*)) \
		packaging/drystone-aws packaging/host/* terraform/scripts/* terraform/tests/stubs/machine
	$(RUN) ruff check --no-cache .
	$(RUN) ruff format --no-cache --check .
	scripts/lint-js
	$(RUN) cargo deny --locked check licenses sources
	$(RUN) cargo clippy $(CARGO_FLAGS) --all-targets -- --deny warnings

bench: build
	@scripts/install bench
	$(RUN) "$(BUILT)/bench" $(ARGS)
