PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-slow test-python test-sanitized test-lowest test-container lint docs soak bench bench-channels bench-data bench-snapshots bench-stalls bench-cluster bench-page clean

run: $(VENV)/.base
	$(BIN)/tensorlib serve $(ARGS)

JOBS ?= 2
PARALLEL := --numprocesses $(JOBS) --dist loadfile
# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile anew.
COMPILE := $(BIN)/python -m compileall -q tensorlib service

test:
	@echo "This takes about 4 minutes on two cores, after a minute of installing the first time."
	@$(MAKE) --no-print-directory $(VENV)/.test
	@$(COMPILE)
	$(BIN)/pytest $(PARALLEL) -m 'not slow and not container' $(ARGS)

test-slow:
	@echo "This takes about 10 minutes on two cores, with every optional package installed."
	@$(MAKE) --no-print-directory $(VENV)/.test
	@$(COMPILE)
	$(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

# The quick tests of all that the C extension has a part in.
CLIENT := $(foreach name,copies docstrings drafts failed_gets kinds messages,client/test_$(name).py)
NATIVE := $(addprefix tests/,channels $(CLIENT) client/test_store.py core/test_fuzz.py links native \
	released views)
test-python: $(VENV)/.test
	@$(COMPILE)
	TENSORLIB_PURE=1 $(BIN)/pytest $(PARALLEL) -m 'not slow' $(NATIVE) $(ARGS)

test-sanitized: $(VENV)/.test
	$(BIN)/python tests/sanitized.py $(PARALLEL) $(ARGS)

# The quick tests that depend on the version of a library, and then two of the slow files.
LOWEST := TESTS_NUMPY_2_PYTHON=$(abspath $(BIN))/python $(VENV)-lowest/bin/pytest $(PARALLEL)
test-lowest: $(VENV)/.base $(VENV)-lowest/.ready
	@$(COMPILE)
	$(LOWEST) -m 'not slow' $(addprefix tests/,api channels/test_channels.py cli/test_cli.py $(CLIENT) \
		core/test_fuzz.py formats frameworks plasma released store/test_subprocesses.py views) $(ARGS)
	$(LOWEST) tests/frameworks/test_dask.py tests/peers/test_peers.py $(ARGS)

test-container: $(VENV)/.test
	$(BIN)/pytest -m container tests/deployment $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict $(ARGS)

DURATION ?= 600
soak: $(VENV)/.test
	$(BIN)/python tests/soak.py --seconds $(DURATION) $(ARGS)

bench: $(VENV)/.bench $(VENV)-peers/.ready
	$(BIN)/python -m benchmarks --peers $(VENV)-peers/bin/python $(ARGS)

bench-channels: $(VENV)/.bench
	$(BIN)/python -m benchmarks.channels $(ARGS)

bench-data: $(VENV)/.bench
	$(BIN)/python -m benchmarks.data $(ARGS)

bench-snapshots: $(VENV)/.base
	$(BIN)/python -m benchmarks.snapshots $(ARGS)

bench-stalls: $(VENV)/.base
	$(BIN)/python -m benchmarks.stalls $(ARGS)

bench-cluster: $(VENV)/.base
	$(PIP) --editable '.[dask]'
	$(BIN)/python -m benchmarks.cluster $(ARGS)

bench-page: $(VENV)/.bench
	$(BIN)/python -m benchmarks.page

clean:
	rm -rf $(VENV) $(VENV)-lowest $(VENV)-peers build dist *.egg-info tensorlib/*.so

$(VENV)/.base: pyproject.toml constraints.txt $(wildcard tensorlib/_c/* tensorlib/include/*)
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(PIP) --editable '.[test]'
	touch $@

# Of two pins for one package, the first is kept.
$(VENV)-lowest/.ready: pyproject.toml constraints-lowest.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	awk -F== '!seen[$$1]++' constraints-lowest.txt constraints.txt >$(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt \
		--editable '.[dask,test,urls]'
	touch $@

$(VENV)/.lint: $(VENV)/.base
	$(PIP) ruff mypy
	touch $@

# mkdocstrings lays out signatures with ruff.
$(VENV)/.docs: $(VENV)/.base
	$(PIP) mkdocs mkdocs-material mkdocstrings-python ruff
	touch $@

$(VENV)/.bench: $(VENV)/.base benchmarks/requirements.txt
	$(PIP) --requirement benchmarks/requirements.txt
	touch $@

# Plasma ended with pyarrow 11, which needs NumPy 1 and has no wheel after Python 3.11.
PEERS_PYTHON ?= $(PYTHON)
$(VENV)-peers/.ready: benchmarks/requirements-peers.txt
	$(PEERS_PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/python -m pip install --quiet --requirement $<
	touch $@
