PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-frameworks test-wheel lint bench

demo: .venv/installed
	$(BIN)/voxloom score samples/speech.flac

test: .venv/installed-dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-frameworks: .venv/frameworks/installed
	OPENBLAS_NUM_THREADS=1 .venv/frameworks/bin/pytest -q -n 2 --dist loadfile \
		tests/isolated/test_livekit.py tests/isolated/test_pipecat.py

test-wheel: .venv/installed-dev
	$(BIN)/pytest -q tests/isolated/test_wheel.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/voxloom bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q engine stream tools
	touch $@

# Importing OpenVINO sends telemetry unless one has opted out.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/opt_in_out --opt_out
	touch $@

# Pipecat holds soundfile and protobuf back, so the frameworks get an environment of their own.
.venv/frameworks/installed: pyproject.toml
	$(PYTHON) -m venv .venv/frameworks
	.venv/frameworks/bin/pip install --quiet --no-compile --editable '.[livekit,pipecat]' \
		livekit-plugins-silero pytest pytest-xdist
	touch $@
