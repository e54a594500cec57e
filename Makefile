PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt
CPU_TORCH := $(PIP) --no-deps $(shell grep '^torch==' constraints.txt)+cpu

# Installing is much quicker without compiling every module, so Python must be free to cache those that it uses.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu docs lint install fuzz

demo: $(READY)
	$(BIN)/pyfedpriv demo --force

# The test processes share the cores, so each takes one thread, and idle threads must not spin.
test: $(READY)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 10

# Installs nothing, so that it runs on a machine without a network. Results go to $OUT, or else to out/gpu.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build

# Writes the reference and the results' tables anew, and then the site into build/site.
docs: $(READY)
	$(BIN)/python docs/reference.py
	$(BIN)/python -m benchmarks tables
	$(BIN)/mkdocs build

install: $(READY)

# Needs clang, with libFuzzer.
fuzz:
	mkdir -p build
	clang++ -std=c++17 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all csrc/fuzz.cpp -o build/fuzz
	build/fuzz -max_total_time=60 -use_value_profile=1 -artifact_prefix=build/

# Without a GPU, torch's CPU build is gigabytes smaller. Where there is none, as on macOS, the usual build serves.
$(READY): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	nvidia-smi >/dev/null 2>&1 || $(CPU_TORCH) 2>/dev/null || \
		$(CPU_TORCH) --index-url https://download.pytorch.org/whl/cpu 2>/dev/null || true
	$(PIP) torch
	$(PIP) --editable '.[dev,flower,opacus,ray]'
	touch $@
