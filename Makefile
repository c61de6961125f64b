# Needs Rust and Python 3. Servers and tools install themselves under ~/.cache/hopgate.
STACK := localstack/stack.py run
TOOLS = $$(localstack/install.py $(1))
HOPGATE ?= $(or $(CARGO_TARGET_DIR),target)/release/hopgate

.PHONY: demo test soak bench lint release

demo: release
	$(STACK) "$(call TOOLS,clients)/python" localstack/demo.py $(HOPGATE)

# The tests mostly wait, so more of them run at once than there are cores.
test:
	localstack/install.py clients > /dev/null
	localstack/install.py checks > /dev/null
	cargo test --locked --no-run
	$(STACK) cargo test --locked -- --test-threads 4 $(ONLY)
	@if command -v chromedriver > /dev/null; \
	then $(STACK) cargo test --locked --test integration -- --ignored board::; \
	else echo "Not run: the board's test, which needs chromium and chromedriver on PATH."; fi

soak:
	$(STACK) cargo test --locked --release --test integration -- --ignored --nocapture --test-threads 1 --skip board:: --skip corpus_ $(ONLY)

bench: release
	$(STACK) cargo bench --locked --bench bench -- $(ONLY)

lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	"$(call TOOLS,checks)/ruff" check .
	"$(call TOOLS,checks)/ruff" format --check .
	"$(call TOOLS,checks)/mypy" --strict --ignore-missing-imports localstack docs/examples benches
	"$(call TOOLS,checks)/shellcheck" .ci/run

release:
	cargo build --locked --release
