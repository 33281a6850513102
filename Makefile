PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := .venv-lowest
PEER := .venv-clip-retrieval
RUNTIMES := .venv-runtimes
# For the benchmarks: a folder of JPEGs. Without one they make up their own.
IMAGES ?=
# For bench-gpu, which installs nothing: a Python that has torch and our other libraries. DEVICE=cpu rehearses it.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
DEVICE ?= cuda
COUNT ?= $(if $(filter cpu,$(DEVICE)),64,32768)
FEED_COUNT ?= $(if $(filter cpu,$(DEVICE)),2000,32768)
ROUNDS ?= 2

.PHONY: install install-gpu demo test test-lowest stress bench bench-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Both builds own the module `faiss`, so each must be gone before the other comes.
install-gpu: install
	$(BIN)/pip uninstall --quiet --yes faiss-cpu faiss-gpu
	$(BIN)/pip install --quiet faiss-gpu
	$(BIN)/python -c 'import faiss; print("FAISS sees", faiss.get_num_gpus(), "GPUs")'

demo: install
	$(BIN)/python -m pipelines.demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The same tests, with each direct dependency at the lowest version that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
		print(*(each.replace('>=', '==') for each in p['dependencies']), sep='\n')" > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/lowest.txt --editable '.[dev]'
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile

stress: install
	$(BIN)/python -m tests.stress

$(PEER)/.installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet clip-retrieval
	$(PEER)/bin/pip install --quiet --no-deps 'setuptools<70'  # its `clip` imports pkg_resources
	touch $@

$(RUNTIMES)/.installed:
	$(PYTHON) -m venv $(RUNTIMES)
	$(RUNTIMES)/bin/pip install --quiet openvino nncf onnxruntime onnxscript pillow torch transformers
	touch $@

bench: install $(PEER)/.installed $(RUNTIMES)/.installed
	$(BIN)/python -m pipelines.bench.encoding $(if $(IMAGES),--images '$(IMAGES)') \
		--clip-retrieval $(PEER)/bin/python --runtimes $(RUNTIMES)/bin/python --chart build/speed.png

bench-gpu:
	$(GPU_PYTHON) -m pytest --quiet tests/models/test_cuda.py
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pipelines.bench.feed --device $(DEVICE) --count $(FEED_COUNT) --rounds $(ROUNDS) --only feed
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pipelines.bench.encoding --model random --device $(DEVICE) \
		--count $(COUNT) --rounds $(ROUNDS) --baseline 'tuned script' --only 'plain loop' --only 'tuned script' \
		--only embedstore --only 'embedstore --compile' --only 'embedstore --compile --fast' --only 'model alone'
