PYTHON ?= python3
BIN := .venv/bin
ARM := .venv/arm
WINDOWS := .venv/windows
UV := $(BIN)/uv --quiet
JOBS ?= 2  # processes that run tests; more are quicker, and take more memory
export OPENBLAS_NUM_THREADS := 1
unexport PYTHONDONTWRITEBYTECODE  # tests start many processes, and each would compile all it imports

.PHONY: demo lint bench test test-gateways test-benchmarks test-frameworks test-wheel
.PHONY: test-oldest test-newest test-arm test-windows

demo: .venv/installed
	$(BIN)/voxloom score samples/speech.flac

test: .venv/installed-dev
	$(BIN)/pytest -q -n $(JOBS) --dist loadfile --ignore tests/benchmarks --ignore tests/stream/gateways

test-gateways: .venv/installed-dev
	$(BIN)/pytest -q -n $(JOBS) --dist loadfile tests/stream/gateways

test-benchmarks: .venv/installed-dev
	$(BIN)/pytest -q -n $(JOBS) --dist loadfile tests/benchmarks

test-frameworks: .venv/frameworks/installed
	.venv/frameworks/bin/pytest -q -n 2 --dist loadfile \
		tests/isolated/test_livekit.py tests/isolated/test_pipecat.py tests/isolated/test_bench.py \
		tests/isolated/test_smart_turn.py tests/isolated/test_vendor_services.py

test-wheel: .venv/installed-dev
	$(BIN)/pytest -q tests/isolated/test_wheel.py

# The lowest versions that pyproject.toml allows; and the newest Python, which needs micromamba.
test-oldest test-newest: test-%: .venv/%/installed
	.venv/$*/bin/pytest -q tests/isolated/test_versions.py tests/stream/test_manifest.py \
		tests/engine/codegen/test_interpreter.py tests/tools/test_terminal.py \
		tests/stream/sherpa/test_hugging_face.py

# Runs the NEON code on an emulator, in about five minutes. It needs qemu-user and micromamba. The
# emulator starts no child processes, so the test with guard pages is run here by itself.
QEMU := PYTHONPATH=.ci:tests qemu-aarch64 -cpu neoverse-n1 -L $(ARM)/aarch64-conda-linux-gnu/sysroot
test-arm: $(ARM)/installed
	$(QEMU) $(ARM)/bin/python -m pytest -q -k 'not within_its_memory' \
		tests/engine/codegen/test_gemv.py tests/engine/codegen/test_maths.py \
		tests/engine/codegen/test_targets.py tests/engine/quantize/test_quantize.py \
		tests/engine/test_frame_groups.py tests/stream/test_turn.py
	$(QEMU) $(ARM)/bin/python -c 'from support.guarded import run; run("before")'
	$(QEMU) $(ARM)/bin/python -c 'from support.guarded import run; run("after")'

# Runs Windows' Python under Wine, on x86-64. It needs wine64, binutils and micromamba. Wine wants
# a pipe for its output, only pretends to make symbolic links, and cannot tell OpenMP of NUMA nodes.
WINE := WINEPREFIX=$(abspath $(WINDOWS))/wine WINEDEBUG=-all KMP_AFFINITY=disabled \
	WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b' HF_HUB_DISABLE_SYMLINKS=1 HF_HUB_ETAG_TIMEOUT=300 \
	bash -o pipefail -c 'wine "$$@" </dev/null 2>&1 | cat' wine
test-windows: $(WINDOWS)/installed
	$(WINE) $(WINDOWS)/env/Scripts/python.exe -m pytest -q tests/isolated/test_windows.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed-dev .venv/frameworks/installed
	$(BIN)/python -m benchmarks
	.venv/frameworks/bin/python -m benchmarks adapters

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q engine stream tools
	touch $@

# Importing OpenVINO sends telemetry unless one has opted out.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/opt_in_out --opt_out
	touch $@

# Pipecat holds soundfile and protobuf back, so the frameworks get an environment of their own.
.venv/frameworks/installed: .venv/installed-dev
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(UV) pip install --python $(@D) --editable '.[gateway,livekit,pipecat]' 'pipecat-ai[deepgram]' \
		livekit-plugins-deepgram livekit-plugins-openai livekit-plugins-silero \
		pytest pytest-xdist tomli-w wyoming
	$(UV) pip install --python $(@D) --no-deps silero-vad==6.3
	touch $@

.venv/oldest/installed: .venv/installed-dev
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(UV) pip install --python $(@D) --resolution lowest-direct --editable . 'pytest>=8.1' \
		'python-speech-features>=0.6'
	touch $@

.venv/newest/installed: .venv/installed-dev
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python
	$(UV) pip install --python $(@D) --editable . pytest python-speech-features
	touch $@

$(ARM)/installed: pyproject.toml
	micromamba create --yes --quiet --prefix $(abspath $(ARM)) --platform linux-aarch64 \
		--channel conda-forge python=3.11 sysroot_linux-aarch64=2.28
	$(PYTHON) -m pip install --quiet --upgrade --target $(ARM)/lib/python3.11/site-packages \
		--python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--only-binary :all: filelock llvmlite msgspec numpy onnx platformdirs pytest scipy
	touch $@

# Wine 8 lacks the library from which packages written in Rust take random numbers, so this links one.
$(WINDOWS)/installed: pyproject.toml
	rm -rf $(WINDOWS)
	micromamba create --yes --quiet --prefix $(abspath $(WINDOWS))/python --platform win-64 \
		--channel conda-forge python=3.11
	printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > $(WINDOWS)/random.def
	ld -m i386pep --shared -e 0 -o $(WINDOWS)/python/bcryptprimitives.dll $(WINDOWS)/random.def
	$(WINE) $(WINDOWS)/python/python.exe -m venv $(WINDOWS)/env
	$(WINE) $(WINDOWS)/env/Scripts/python.exe -m pip install --quiet --no-compile \
		--editable '.[microphone,recognition,gateway,whisper,turns]' pytest tomli-w wyoming
	touch $@
