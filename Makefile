# make test UPSTREAM=1.6.4 PYTHON=3.10
#   UPSTREAM  a livekit-agents release; the default is the one in constraints.txt
#   PYTHON    a version, command or path; the default is python3
UPSTREAM ?=
PYTHON ?=
ARGS ?=
EXTRAS ?=

VENV := .venv$(if $(UPSTREAM),-$(UPSTREAM))$(if $(PYTHON),-$(notdir $(PYTHON)))$(if $(EXTRAS),-extras)
BIN := $(VENV)/bin
UV := .tools/bin/uv
FAULTS := livekit-plugins/livekit-plugins-faults
# Another release needs other dependencies, so only the development tools stay pinned for it.
TOOLS := aiosqlite|hypothesis|mypy|pyee|pytest|pytest-asyncio|pytest-xdist|ruff|sentry-sdk|uvloop
PINS := $(if $(UPSTREAM),grep -E '^($(TOOLS))==',cat) constraints.txt
# 1.8.9 is the latest release that the official plugins are published for.
PLUGINS := UPSTREAM=1.8.9 EXTRAS=openai,deepgram,cartesia,assemblyai,elevenlabs,google,langchain
# The tests start hundreds of Pythons, and each would compile the same files again.
unexport PYTHONDONTWRITEBYTECODE
# Stock leaves coroutines behind, which complain when they are collected.
CONFIRM := LIVEKIT_HARDENED_DISABLE=all $(BIN)/pytest --confirm \
	-W ignore::pytest.PytestUnraisableExceptionWarning

.PHONY: record demo test confirm test-worker confirm-worker test-plugins test-installs matrix
.PHONY: test-all test-each-fix test-monitoring mutate
.PHONY: test-package test-room confirm-room test-seams changes lint types bench bench-plugins env lock
.PHONY: test-server

# By default on the oldest supported release, which has all of their defects.
demo: $(if $(UPSTREAM),env)
	@$(if $(UPSTREAM),$(BIN)/python examples/demo.py,$(MAKE) --no-print-directory demo UPSTREAM=1.6.4)

test: env
	$(BIN)/pytest $(ARGS)

confirm: env
	$(CONFIRM) $(ARGS)

# Real worker processes, against a stand-in server on loopback.
test-worker: env
	$(BIN)/pytest tests/worker $(ARGS)

confirm-worker: env
	$(CONFIRM) tests/worker $(ARGS)

# A real worker whose jobs join a real rtc.Room, against a stand-in server on this machine.
test-room: env
	$(BIN)/pytest tests/room $(ARGS)

confirm-room: env
	$(CONFIRM) tests/room $(ARGS)

# The same against the livekit-server on PATH, with the fixes on and off. CALLS=200 adds a long run.
test-server:
	@command -v livekit-server >/dev/null || { echo "No livekit-server on PATH: get one from \
	https://github.com/livekit/livekit/releases" >&2; exit 1; }
	@$(MAKE) --silent --no-print-directory env
	tests/server/isolated $(BIN)/pytest tests/server $(ARGS)

# The official plugins and a stdio MCP server, against stand-in providers on loopback.
test-plugins:
	$(MAKE) --no-print-directory test $(PLUGINS) ARGS="tests/plugins $(ARGS)"

# Many small edits to a copy of upstream, each of which must be harmless or noticed.
test-seams: env
	$(BIN)/pytest tests/seams $(ARGS)

# Rewrites patching/record.json. ARGS names further Pythons whose compilers it is to know.
record: | $(UV)
	@$(MAKE) --silent --no-print-directory env VENV=.venv-record
	PYTHONPATH=.ci:tests .venv-record/bin/python .ci/record/main.py $(UV) .venv-record/bin/python $(ARGS)

# What has changed under the fixes in UPSTREAM, since the newest tested release or the one in ARGS.
changes: env
	@$(BIN)/python .ci/changes.py $(UV) $(ARGS)

# `pytest --pyargs livekit_hardened` in other people's projects.
test-package: env
	$(BIN)/pytest tests/package $(ARGS)

# The alert rules. It needs `promtool`.
test-monitoring: env
	$(BIN)/pytest tests/monitoring $(ARGS)

# The package's tests without each fix in turn.
test-each-fix: env
	$(BIN)/pytest tests/mutation $(ARGS)

# Removes each of the fixes' changes in turn, and lists those that no test misses. Try ARGS=--help.
mutate: env
	@PYTHONPATH=tests $(BIN)/python -m mutation $(ARGS)

# The full sets, of which .ci/run takes a part.
ON_EVERY_RELEASE := test confirm test-worker confirm-worker
test-all:
	$(MAKE) $(ON_EVERY_RELEASE) UPSTREAM=1.6.4 PYTHON=3.10
	$(MAKE) $(ON_EVERY_RELEASE) UPSTREAM=1.7.1 PYTHON=3.12
	$(MAKE) $(ON_EVERY_RELEASE) test-room confirm-room UPSTREAM=1.8.10 PYTHON=3.13
	EDITS=all $(MAKE) $(ON_EVERY_RELEASE) test-room test-seams test-package test-each-fix \
		types UPSTREAM=1.9.0 PYTHON=3.13
	$(MAKE) lint types test-plugins test-installs test-monitoring

# Installs into new environments, so it needs the package index.
test-installs: env
	UV=$(abspath $(UV)) $(BIN)/pytest tests/installs $(ARGS)

# Every supported release, or those in ARGS. Each environment takes one release at a time.
MATRIX_VENVS ?= .venv-matrix-1 .venv-matrix-2
matrix: | $(UV)
	@for venv in $(MATRIX_VENVS); do \
		$(MAKE) --silent --no-print-directory env VENV=$$venv UPSTREAM=1.8.10 || exit; \
	done
	@python3 .ci/matrix.py $(UV) "$(MATRIX_VENVS)" $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: env
	$(BIN)/mypy

bench: env
	@$(BIN)/python benchmarks/run.py $(ARGS)
	@$(if $(ARGS),,$(BIN)/python benchmarks/grace_period.py)
	@$(if $(ARGS),,$(MAKE) --no-print-directory bench-plugins)

# The groups that need the official plugins, or those in ARGS.
bench-plugins:
	@$(MAKE) --no-print-directory bench $(PLUGINS) ARGS="$(or $(ARGS),plugins)"

env: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml $(FAULTS)/pyproject.toml constraints.txt .ci/placeholders.py \
		$(if $(EXTRAS),Makefile) | $(UV)
	$(UV) venv --quiet --clear --python $(or $(PYTHON),python3) $(VENV)
	$(PINS) > $(VENV)/constraints.txt
	python3 .ci/install.py $(UV) $(BIN)/python --compile-bytecode -c $(VENV)/constraints.txt \
		--group dev -e '.[test$(EXTRAS:%=,%)]' -e $(FAULTS) $(if $(UPSTREAM),livekit-agents==$(UPSTREAM))
	touch $@

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version 3.10 --no-header --no-annotate \
		--group dev --extra test pyproject.toml -o constraints.txt
	$(UV) lock --quiet --upgrade
