PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-lowest test-container lint soak bench bench-stalls bench-cluster clean

run: $(VENV)/.base
	$(BIN)/tensorlib serve $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest $(ARGS)

# Slow, and with little that depends on the version of a library.
SLOW := access budget cli_doctor crashes credentials deployment examples failures files_fuzz \
	files_memory fuzz guarantees memory model peers_* resources retries soak workloads_*
test-lowest: $(VENV)/.base $(VENV)-lowest/.ready
	TESTS_NUMPY_2_PYTHON=$(abspath $(BIN))/python $(VENV)-lowest/bin/pytest -n 2 --dist loadfile \
		$(SLOW:%=--ignore-glob='tests/*/test_%.py') $(ARGS)

test-container: $(VENV)/.test
	$(BIN)/pytest -m container tests/deployment $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

DURATION ?= 600
soak: $(VENV)/.test
	$(BIN)/python tests/soak.py --seconds $(DURATION) $(ARGS)

bench: $(VENV)/.bench $(VENV)-peers/.ready
	$(BIN)/python -m benchmarks --peers $(VENV)-peers/bin/python $(ARGS)

bench-stalls: $(VENV)/.base
	$(BIN)/python -m benchmarks.stalls $(ARGS)

bench-cluster: $(VENV)/.base
	$(PIP) --editable '.[dask]'
	$(BIN)/python -m benchmarks.cluster $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-lowest $(VENV)-peers build dist *.egg-info

$(VENV)/.base: pyproject.toml constraints.txt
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
		--editable '.[dask,test]' pytest-xdist
	touch $@

$(VENV)/.lint: $(VENV)/.base
	$(PIP) ruff mypy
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
