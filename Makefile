PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
GPU_VENV := .venv-gpu
# Torch-TensorRT's RTX flavour is built for Linux on x86-64.
TRT_CHECK := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),trt-check,dev)
PACKAGES := core runtime serve validate convert deploy cli data
# A file's tests stay together, since they share servers. Each worker takes a few GB.
PARALLEL := --numprocesses auto --maxprocesses 2 --dist loadfile

.PHONY: demo test lint acceptance benchmarks test-gpu test-compose tools

demo: $(VENV)/demo.stamp
	$(BIN)/triton-parity demo

test: $(VENV)/test.stamp
	$(BIN)/pytest $(PARALLEL)

# mypy cannot follow setuptools' mapping of folders to one namespace, so it is given links.
lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	mkdir -p $(VENV)/typing/triton_parity
	for each in $(PACKAGES); do ln -sfn ../../../$$each $(VENV)/typing/triton_parity/$$each; done
	cd $(VENV)/typing && ../bin/mypy --config-file ../../pyproject.toml -p triton_parity

acceptance: $(VENV)/acceptance.stamp
	$(BIN)/pytest $(PARALLEL) -m acceptance

# With NGC_IMAGES=26.10, it uses this machine's Docker and NVIDIA's images of that tag.
test-compose: $(VENV)/test.stamp $(if $(NGC_IMAGES),,tools)
	$(BIN)/pytest -m compose tests/containers $(if $(NGC_IMAGES),--ngc-images $(NGC_IMAGES))

tools: $(VENV)/tools/bin/actionlint

benchmarks: $(VENV)/demo.stamp
	status=0; for each in verdict_speed scaling large_outputs large_model serving_speed \
			onnx_speed perf_analyzer replicas readers; do \
		$(BIN)/python benchmarks/$$each.py || status=1; \
	done; exit $$status

# Its own environment, since the two flavours of Torch-TensorRT install the same package.
test-gpu:
	@nvidia-smi -L || { echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 3; }
	test -x $(GPU_VENV)/bin/python || $(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[dev,onnx,trt]'
	$(GPU_VENV)/bin/pytest --require-gpu -m 'cuda or tensorrt'

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). torch is large, so this takes a few minutes the first time."
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[onnx]'
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

$(VENV)/test.stamp: $(VENV)/demo.stamp
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,timm,hf,audio,parquet,sagemaker,pack,$(TRT_CHECK)]'
	touch $@

# Acceptance checks embeddings against the first, and takes photographs from the second.
$(VENV)/acceptance.stamp: $(VENV)/test.stamp
	$(BIN)/python -m pip install --quiet -c constraints.txt sentence-transformers scikit-image
	touch $@

$(VENV)/tools/bin/actionlint: | $(BIN)/python
	@manager=$$(command -v micromamba || command -v conda) || { \
		echo "micromamba or conda is needed, to install docker-compose and actionlint." >&2; exit 3; \
	}; \
	"$$manager" create --quiet --yes --prefix "$(abspath $(VENV))/tools" \
		--override-channels --channel conda-forge docker-compose actionlint
