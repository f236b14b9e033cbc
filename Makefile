# Every target sets up .venv by itself. `make help` lists them.
PYTHON ?= python3
# pip options for installing torch alone, such as the index of its CPU build.
TORCH_PIP_ARGS ?=
BIN := .venv/bin
NBVAL := --nbval --nbval-current-env --nbval-sanitize-with notebooks/nbval.cfg

.PHONY: help lab test lint test-units test-lessons test-browser refresh

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "%-14s %s\n", $$1, $$2}'

lab: .venv/.test ## open JupyterLab at the first lesson
	$(BIN)/gradclinic lab notebooks

test: lint test-units test-lessons ## lint, types, unit tests, and every lesson under strict nbval

lint: .venv/.test ## ruff on code, tests and notebooks; mypy on src
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-units: .venv/.test ## the library's tests, and the checks on exercises and docs
	$(BIN)/pytest

test-lessons: .venv/.test ## run the lessons and compare with their stored outputs
	$(BIN)/pytest $(NBVAL) notebooks

test-browser: .venv/.browser ## run the lessons and move their widgets in Chromium
	$(BIN)/pytest -m browser tests/browser

refresh: .venv/.test ## run the lessons and store clean outputs
	$(BIN)/python tools/refresh.py notebooks/*.ipynb

.venv/.torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt $(TORCH_PIP_ARGS) torch
	@touch $@

# .venv/.NAME records that the package is installed with the extra NAME.
.venv/.%: pyproject.toml .venv/.torch
	$(BIN)/pip install -q -c constraints.txt -e '.[test,$*]'
	@touch $@
