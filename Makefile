# Needs Rust and Python 3. Servers and tools install themselves under ~/.cache/hopgate.
STACK := localstack/stack.py run
TOOLS = $$(localstack/install.py $(1))
HOPGATE ?= $(or $(CARGO_TARGET_DIR),target)/demo/hopgate
# For the tests that need a program which only the system's packages have. .ci/run installs those.
IF_INSTALLED = if ! command -v $(1) > /dev/null; then echo "Not run: $(2) needs $(1) on PATH."; \
	elif [ -z "$(ONLY)" ]; then cargo test --locked --test integration -- --ignored $(2); fi

.PHONY: demo test test-on-stack test-frameworks soak bench lint release

demo:
	cargo build --locked --profile demo
	$(STACK) "$(call TOOLS,clients)/python" localstack/demo.py $(HOPGATE)

# The tests mostly wait, so more of them run at once than there are cores.
test:
	localstack/install.py clients > /dev/null
	localstack/install.py checks > /dev/null
	cargo test --locked --no-run
	$(STACK) $(MAKE) --no-print-directory test-on-stack

test-on-stack:
	cargo test --locked -- --test-threads 8 $(ONLY)
	@$(call IF_INSTALLED,chromedriver,board::)
	@$(call IF_INSTALLED,promtool,promtool_)

# Real workers, the examples, and the Terraform provider. It also needs Java, Maven, Node, and the PHP packages that .ci/run installs.
test-frameworks:
	$(STACK) cargo test --locked --test integration -- --ignored --test-threads 2 $(or $(ONLY),frameworks:: examples:: with_the_real_provider)

soak:
	$(if $(ONLY),,HOPGATE_HISTORIES=200000 cargo test --locked --lib -- --nocapture the_promises_hold)
	$(STACK) cargo test --locked --release --test integration -- --include-ignored --nocapture --test-threads 1 $(or $(ONLY),the_long_run within_two_points a_minute_apart a_hundred_queues default_thresholds three_hundred_queues)
	$(if $(ONLY),,RABBITMQ_STATISTICS_SECONDS=60 HOPGATE_STACK_PORT=21720 $(MAKE) soak ONLY="within_two_points a_minute_apart that_polls")

bench:
	$(STACK) cargo bench --locked --bench bench -- $(ONLY)

lint:
	cargo fmt --check -- src/format/*.rs
	cargo clippy --locked --all-targets -- -D warnings
	"$(call TOOLS,checks)/ruff" check .
	"$(call TOOLS,checks)/ruff" format --check .
	"$(call TOOLS,checks)/mypy" --strict --ignore-missing-imports localstack docs/examples benches
	"$(call TOOLS,checks)/shellcheck" .ci/run

release:
	cargo build --locked --release
