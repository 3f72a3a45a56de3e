# docs/install.md describes the targets and these settings.
PYTHON ?= python3
FBGEMM ?= auto
TORCH_INDEX ?=
LAB_ARGS ?=
GPU_ARGS ?=

BIN := .venv/bin
# pip would take minutes to compile every installed file. Python compiles the few that are imported.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt
LATEST := .venv-latest/bin/python -m pip install --constraint .venv-latest/constraints.txt
STAMP := .venv/.setup-$(FBGEMM)
NOTEBOOKS := $(wildcard notebooks/*.ipynb)
CELL_TIMEOUT := 300

ifeq ($(filter auto cpu cuda,$(FBGEMM)),)
$(error FBGEMM must be auto, cpu or cuda, not "$(FBGEMM)")
endif

.PHONY: setup lab test test-latest bench gpu lint unit notebooks browser execute-notebooks pins

setup: $(STAMP)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("recviz needs Python 3.10 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import sys; sys.platform == "linux" or sys.exit("FBGEMM has wheels for Linux only; see docs/install.md")'
	$(PYTHON) -m venv .venv

# torch goes in first because it is what knows whether a GPU is usable. The two FBGEMM builds own
# the same files, so changing build removes both. torchrec goes in without its requirements,
# which name the CUDA build.
$(STAMP): constraints.txt pyproject.toml setup.py recviz/_native/loops.c | $(BIN)/pip
	@rm -f .venv/.setup-*
	$(if $(TORCH_INDEX),$(INSTALL) --no-deps --index-url $(TORCH_INDEX) torch)
	$(INSTALL) torch numpy
	@set -e; build=$(FBGEMM); \
	if [ $$build = auto ]; then \
	    build=$$($(BIN)/python -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")'); \
	fi; \
	if [ $$build = cpu ]; then other=fbgemm-gpu; else other=fbgemm-gpu-cpu; fi; \
	if $(BIN)/python -m pip show --quiet $$other 2>/dev/null; then \
	    $(BIN)/python -m pip uninstall --yes fbgemm-gpu fbgemm-gpu-cpu; \
	fi; \
	echo "Installing with the $$build build of FBGEMM"; \
	$(INSTALL) --no-warn-conflicts --editable ".[$$build,demo,dev]"
	$(INSTALL) --no-deps torchrec
	$(BIN)/python -c 'from recviz._stack import require_torchrec; require_torchrec()'
	$(BIN)/python -c 'import matplotlib.pyplot' # Or a notebook may print that it is listing fonts.
	@touch $@

# default_url, unlike a file argument, also makes the printed link open the notebook.
lab: setup
	$(BIN)/jupyter lab --ip=127.0.0.1 $(if $(filter 0,$(shell id -u)),--allow-root) \
	    --LabApp.default_url=/lab/tree/notebooks/quickstart.ipynb $(LAB_ARGS)

# The unit tests fill two cores. The browser tests wait on real time, and what runs beside them is
# `nice`. torch's idle threads must not spin on the cores that other processes need.
test: setup
	$(MAKE) unit
	OMP_WAIT_POLICY=passive $(MAKE) --jobs=2 --output-sync=target browser lint notebooks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy

unit: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m "not browser" --numprocesses=2 --dist=loadfile

notebooks: setup
	nice $(BIN)/pytest --nbval --nbval-current-env --nbval-cell-timeout=$(CELL_TIMEOUT) \
	    --nbval-sanitize-with=tests/nbval.cfg notebooks

browser: setup
	$(BIN)/pytest -m browser

bench: setup
	for name in live answers trackers plain scale logs dedup offline; do $(BIN)/python benchmarks/$$name.py || exit; done

# With the Python at hand, which needs only torch and numpy. The compiled loops are optional.
gpu:
	-$(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH=.:tests:benchmarks $(PYTHON) -m unittest test_gpu
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py $(GPU_ARGS)

# The newest supported versions, in an environment of their own.
test-latest:
	$(PYTHON) -m venv .venv-latest
	grep -viE '^(torch|fbgemm|nvidia|triton|cuda)' constraints.txt > .venv-latest/constraints.txt
	$(LATEST) $(if $(TORCH_INDEX),--no-deps --index-url $(TORCH_INDEX)) torch==2.14.1
	$(LATEST) --editable ".[demo,dev]" fbgemm-gpu-cpu==1.9.0 tensordict torchmetrics tqdm pyre-extensions
	$(LATEST) --no-deps torchrec==1.9.2
	.venv-latest/bin/pytest -m "not browser"

# Widget state would add megabytes that GitHub cannot show; timings would change on every run.
execute-notebooks: setup
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace \
	    --ExecutePreprocessor.timeout=$(CELL_TIMEOUT) \
	    --ExecutePreprocessor.store_widget_state=False \
	    --ExecutePreprocessor.record_timing=False $(NOTEBOOKS)

# Needs uv, because pip cannot resolve for several Pythons at once. Existing pins are kept.
pins:
	uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.10 \
	    --no-annotate --custom-compile-command "make pins" --output-file constraints.txt
