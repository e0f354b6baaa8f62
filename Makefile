PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-quick lint bench tools tools-quick check-cluster lock rules

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,bench]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# Two files at a time. Threads that spin while they wait would slow both several times over.
# The tests start hundreds of processes, each of which would compile its imports without bytecode.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m 'not slow and not cluster'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# DATA is a folder of public data sets. `benchmarks/all.py --help` gives its layout, and the ARGS.
bench: install
	$(BIN)/pip install --quiet -c constraints.txt -e '.[peers]'
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry  # or OpenVINO would report its use
	$(BIN)/python benchmarks/all.py $(DATA) $(if $(PARTS),--parts $(PARTS)) $(ARGS)

tools:
	.ci/tools

tools-quick:
	.ci/tools --quick

check-cluster: install tools
	$(BIN)/pytest -m cluster

lock: install
	pins="$$($(BIN)/python docker/lock.py)" && echo "$$pins" > docker/requirements.lock

# Kustomize can neither read outside its folder nor nest one file in another.
rules:
	{ printf '%s\n' '# Written by `make rules` from monitoring/alerts.yaml.' \
	    'apiVersion: monitoring.coreos.com/v1' 'kind: PrometheusRule' \
	    'metadata:' '  name: gptclf' 'spec:'; \
	  sed 's/^./  &/' monitoring/alerts.yaml; } > k8s/base/rules.yaml
