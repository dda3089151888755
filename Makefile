PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

SOURCES := pyproject.toml constraints.txt setup.py $(wildcard wdsray/*/*.[ch])

.PHONY: demo test lint bench fuzz

demo: .venv/core
	$(BIN)/python examples/train_screen.py

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	$(BIN)/python -m benchmarks

fuzz: .venv/dev
	CFLAGS="-g -fsanitize=address,undefined -fno-sanitize-recover=all" \
		$(BIN)/python setup.py -q build --force --build-base build/fuzz --build-lib build/fuzz/lib
	LD_PRELOAD=$$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		PYTHONPATH=build/fuzz/lib:. $(BIN)/python -P -m tests.support.fuzz_jpeg 120

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: $(SOURCES) | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/dev: $(SOURCES) | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	touch $@ .venv/core
