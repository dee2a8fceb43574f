PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip --quiet --disable-pip-version-check
# The tests start gputop hundreds of times, and without byte code each start compiles it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-integration lint bench scores fuzz schemas catalog demos picture wheels hardware-check

# Options go in ARGS, as in: make run ARGS="-p 4242"
run: $(VENV)/.base
	@$(BIN)/gputop --or-demo $(ARGS)

test: lint
	$(BIN)/pytest -n 4 --dist worksteal -q $(ARGS)

# With a real sshd, Prometheus and Slurm, which the tests start on loopback. Installing them needs root, as Slurm does.
COMPONENTS = openssh-server openssh-client prometheus slurm-wlm munge iproute2 procps tcsh
test-integration: $(VENV)/.dev
	@scripts/install_components.sh $(COMPONENTS)
	$(BIN)/pytest -q -m integration tests/integration $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# TRUTH and LOGS are the folders of published measurements and of real logs. ONLY names some of the benchmarks in
# benchmarks/__main__.py. WRITE=1 copies their tables into docs/accuracy.md and docs/cost.md.
BENCHMARKS = $(BIN)/python -m benchmarks $(if $(TRUTH),--truth "$(TRUTH)") $(if $(LOGS),--logs "$(LOGS)") \
	$(if $(WRITE),--write)
bench: $(VENV)/.bench
	$(BENCHMARKS) $(ONLY)

scores: $(VENV)/.bench
	$(BENCHMARKS) --rules="$(ARGS)" scores

FUZZ_S ?= 3600
fuzz: $(VENV)/.base
	$(PIP) install atheris
	$(BIN)/python -m benchmarks.fuzz --seconds $(FUZZ_S)

schemas: $(VENV)/.base
	$(BIN)/python -m scripts.make_schemas

catalog: $(VENV)/.base
	$(BIN)/python -m scripts.make_catalog

demos: $(VENV)/.base
	$(BIN)/python -m scripts.make_demos

picture: $(VENV)/.dev
	PYTHONPATH=tests/rig $(BIN)/python -m scripts.picture docs/images/job.png job 36
	PYTHONPATH=tests/rig $(BIN)/python -m scripts.picture docs/images/overview.png
	PYTHONPATH=tests/rig $(BIN)/python -m scripts.picture docs/images/fleet.png fleet 30

# For a GPU machine without a network: make these here for its Python, and take the folder along.
FOR_PYTHON ?= $(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
wheels: $(VENV)/.base
	rm -rf wheels
	$(PIP) wheel --no-deps --wheel-dir wheels .
	$(PIP) download --only-binary :all: --python-version $(FOR_PYTHON) --dest wheels wheels/gputop-*.whl

# Runs under $(PYTHON) itself, which must have a CUDA build of torch. Nothing is installed into it.
# The installation counts toward the time budget. `exec` makes the script make's own child, so it sees make end.
REPORT ?= hardware-report
hardware-check:
	since=$$(date +%s) && \
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --upgrade --target build/hardware \
		$(if $(wildcard wheels/gputop-*.whl),--no-index --find-links wheels wheels/gputop-*.whl,.) && \
	PYTHONPATH="$(CURDIR)/build/hardware$${PYTHONPATH:+:$$PYTHONPATH}" \
		exec $(PYTHON) -m scripts.hardware_check --since $$since --make-pid $$PPID "$(REPORT)" $(PARTS)

$(BIN)/pip:
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	@echo "Installing gputop in $(VENV)"
	@$(PIP) install --editable .
	@touch $@

# Most of torch is never imported, and compiling all of it takes longer than installing it.
$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(PIP) install --no-compile --editable ".[$*]" torch==2.13.0
	$(BIN)/python -c "import gputop.screens.app, torch._dynamo"
	@touch $@ $(VENV)/.base
