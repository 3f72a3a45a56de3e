# docs/internals.md describes the targets and these settings.
PYTHON ?= python3
FBGEMM ?= auto
TORCH_INDEX ?=
LAB_ARGS ?=
GPU_ARGS ?=
CONDA ?= micromamba

BIN := .venv/bin
# pip would take minutes to compile every installed file. Python compiles the few that are imported.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt
LATEST := .venv-latest/bin/python -m pip install --constraint .venv-latest/constraints.txt
OLDEST := .venv-oldest/bin/python -m pip install --quiet --no-compile --constraint .venv-oldest/constraints.txt
STAMP := .venv/.setup-$(FBGEMM)
NOTEBOOKS := $(wildcard notebooks/*.ipynb)
CELL_TIMEOUT := 300
OLDEST_TESTS := old_stacks magic gpu device_faults tracker steps direct profile sizing diff compare \
    health movement prune_plan mounts page grocery baseline causes published_logs sparse_frames \
    sparse_variable stream_faults

ifeq ($(filter auto cpu cuda,$(FBGEMM)),)
$(error FBGEMM must be auto, cpu or cuda, not "$(FBGEMM)")
endif

.PHONY: setup lab test test-latest test-oldest bench false-alarms gpu lint docs pictures unit notebooks oldest browser execute-notebooks pins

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
	    --LabApp.default_url=/lab/tree/notebooks/01_quickstart.ipynb $(LAB_ARGS)

# The unit tests fill two cores. The browser tests wait on real time, and what runs beside them is
# `nice`. torch's idle threads must not spin on the cores that other processes need.
test: setup
	$(MAKE) unit
	OMP_WAIT_POLICY=passive $(MAKE) --jobs=2 --output-sync=target browser lint docs notebooks oldest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy

docs: setup
	nice $(BIN)/mkdocs build

pictures: setup
	PYTHONPATH=tests $(BIN)/python docs/pictures.py

unit: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m "not browser" --numprocesses=2 --dist=loadfile

notebooks: setup
	nice $(BIN)/pytest --nbval --nbval-current-env --nbval-cell-timeout=$(CELL_TIMEOUT) \
	    --nbval-sanitize-with=tests/nbval.cfg notebooks

browser: setup
	$(BIN)/pytest -m browser

bench: setup
	for name in live answers trackers plain scale logs dedup offline compress stream; do $(BIN)/python benchmarks/$$name.py || exit; done

false-alarms: setup
	PYTHONPATH=benchmarks:notebooks $(BIN)/python tests/false_alarms.py

# With the Python at hand, which needs only torch and numpy. Its setuptools may be too old to read
# pyproject.toml, so the compiler is called as setup.py would call it.
gpu:
	$(CC) -O3 -pthread -shared -fPIC -o recviz/_native/_loops.so recviz/_native/loops.c -DSOURCE_CHECKSUM=$$( \
	    $(PYTHON) -c 'import zlib; print(zlib.crc32(open("recviz/_native/loops.c", "rb").read()))')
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

# Every lower bound in pyproject.toml, the oldest torch with its TorchRec, and Colab's IPython. PyPI
# has no CPU builds of torch, and conda-forge has.
.venv-oldest/.setup: pyproject.toml setup.py recviz/_native/loops.c
	rm -rf .venv-oldest
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv-oldest --override-channels \
	    --channel conda-forge python=3.10 'pytorch=2.7.*=cpu*' pip
	{ grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | grep -vE '^(setuptools|notebook)' | tr '>' =; \
	  printf '%s\n' 'torch==2.7.*' 'tensordict==0.8.*' ipython==7.34.0 ipykernel==6.17.1; \
	} > .venv-oldest/constraints.txt
	$(OLDEST) --editable '.[demo]' pytest nbval aiohttp comm iopath pyre-extensions tensordict torchmetrics==1.0.3
	$(OLDEST) --no-deps fbgemm-gpu-cpu==1.2.0 torchrec==1.2.0
	@touch $@

test-oldest: .venv-oldest/.setup
	.venv-oldest/bin/pytest -m "not browser" $(patsubst %,tests/test_%.py,$(OLDEST_TESTS))
	.venv-oldest/bin/pytest --nbval-lax --nbval-current-env notebooks/01_quickstart.ipynb

# The short form of that.
oldest:
ifeq ($(CI)$(shell command -v $(CONDA)),)
	@echo "Skipped the oldest versions, for want of $(CONDA). See docs/install.md."
else
	nice $(MAKE) .venv-oldest/.setup
	nice .venv-oldest/bin/pytest -p no:cacheprovider $(patsubst %,tests/test_%.py,old_stacks magic sparse_frames)
endif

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
