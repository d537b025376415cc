# Every target creates the virtual environment and installs what it needs.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
# cpu, another label of PyTorch's such as cu130, or pypi for PyPI's build. The environment remembers the choice.
TORCH_BUILD ?= $(or $(patsubst $(VENV)/.torch-%,%,$(wildcard $(VENV)/.torch-*)),cpu)
TORCH_INDEX ?= $(if $(filter pypi,$(TORCH_BUILD)),https://pypi.org/simple,https://download.pytorch.org/whl/$(TORCH_BUILD))
TORCH_VERSION := $(shell sed -n 's/^torch==//p' constraints.txt)
TORCH := $(if $(filter pypi,$(TORCH_BUILD)),torch===$(TORCH_VERSION),torch==$(TORCH_VERSION)+$(TORCH_BUILD))
OLDEST := .venv-oldest
# conda-forge's torch finds its headers through CONDA_PREFIX.
OLDEST_PYTHON := CONDA_PREFIX='$(abspath $(OLDEST))' DS_ACCELERATOR=cpu $(OLDEST)/bin/python
OLDEST_TESTS := tests/layer/test_parity.py tests/layer/test_experts.py tests/layer/test_routing_edges.py tests/engine \
	tests/layer/test_schedules.py tests/layer/test_lockstep.py tests/layer/test_replay.py \
	tests/layer/test_recomputation.py tests/kernels tests/ops
ORDINARY := not builds and not matrix and not tools
TORCH27 := .venv-torch27
TORCH27_PYTHON := CONDA_PREFIX='$(abspath $(TORCH27))' $(TORCH27)/bin/python
# Each tool brings its own pins. LLaMA-Factory keeps that of DeepSpeed outside its metadata, and TRL has none.
TOOLS := llamafactory swift trl
# The last compressed-tensors for torch 2.7.1.
PIP_llamafactory := llamafactory==0.9.5 'deepspeed<=0.18.4' compressed-tensors==0.15.0
PIP_swift := ms-swift==4.6.0 $(shell grep ^deepspeed constraints.txt)
PIP_trl := trl==1.20.0 $(shell grep -E '^(deepspeed|transformers|peft)' constraints.txt)
# Under the Triton that goes with torch 2.7.1, Liger does not import without a GPU.
PIP_LIGER := $(shell grep -E '^(liger-kernel|triton)' constraints.txt)
# As in LLaMA-Factory's Ascend image. The others have 3.11.
PYTHON_llamafactory := 3.12
CONDA_llamafactory := 'torchvision=0.22.*' 'torchaudio=2.7.*'
FREE_PORT := import socket; probe = socket.socket(); probe.bind(("127.0.0.1", 0)); print(probe.getsockname()[1])
TWO_CPU_RANKS = DS_ACCELERATOR=cpu $(BIN)/deepspeed --num_accelerators 2 --master_port $$($(BIN)/python -c '$(FREE_PORT)')

# uv installs no bytecode. Where Python may not write it either, every rank of every test compiles its libraries anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo finetune grpo test test-ascend test-ascend-oldest test-builds test-matrix test-oldest test-slow test-tools quick lint tools torch

# Train a small language model on two CPU ranks. ARGS goes to the script: make demo ARGS=--stock
demo: $(VENV)/.demo-installed
	$(TWO_CPU_RANKS) examples/train_lm.py --deepspeed_config configs/cpu_ep2.json --steps 60 $(ARGS)

# LoRA on the experts of a pretrained chat model, on two CPU ranks. The first run downloads 2.7 GB. ARGS as for demo.
finetune: $(VENV)/.hf-installed
	$(TWO_CPU_RANKS) examples/finetune_chat.py $(ARGS)

# TRL's GRPO on a small random model, on two CPU ranks, in TRL's environment; needs micromamba. ARGS as for demo.
grpo: BIN := .venv-trl/bin
grpo: .venv-trl/.installed
	CONDA_PREFIX='$(abspath .venv-trl)' $(TWO_CPU_RANKS) examples/grpo.py $(ARGS)

# The quick tests, and the Ascend back end's. ARGS goes to pytest, and may choose slow tests too: make test ARGS="-k resume"
test: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -m "$(ORDINARY)$(if $(ARGS),, and not slow)" $(ARGS)
	$(if $(ARGS),,$(MAKE) test-ascend)

# The long sweeps, and the tests that compile, install or start the launcher.
test-slow: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -m "$(ORDINARY) and slow" $(ARGS)

# The Ascend back end against the real torch_npu wheel, which goes into .cache/: make test-ascend ARGS="level1 -k matmul"
test-ascend: $(VENV)/.dev-installed
	$(BIN)/python -m tests.ascend $(ARGS)

# The kernels on other instruction sets, under AddressSanitizer, and on NEON under qemu: make test-builds ARGS="-k neon"
test-builds: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -m builds -rsfE tests/kernels $(ARGS)

# DeepSpeed's settings, each against the same model without our layers: make test-matrix ARGS="-k offload"
test-matrix: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -m matrix tests/engine $(ARGS)

# Python 3.10, torch 2.7.1 and DeepSpeed 0.16.9; needs micromamba. ARGS goes to pytest: make test-oldest ARGS="-k resume"
test-oldest: $(OLDEST)/.installed
	$(OLDEST_PYTHON) -m ds_moe_npu build
	$(OLDEST_PYTHON) -m pytest -p tests.oldest.plugin -m "$(ORDINARY)" -rsfE $(OLDEST_TESTS) $(ARGS)
	$(if $(ARGS),,$(MAKE) test-ascend-oldest)

# Levels 2 and 3 on torch and torch_npu 2.7.1; needs micromamba. ARGS goes to pytest.
test-ascend-oldest: $(TORCH27)/.installed
	$(TORCH27_PYTHON) -m tests.ascend level2 level3 $(ARGS)

# LLaMA-Factory, ms-swift and TRL, and all of transformers' MoE types; needs micromamba: make test-tools ARGS="-k swift"
test-tools: $(VENV)/.dev-installed tools
	$(BIN)/python -m pytest -m tools --durations=12 tests/tools $(ARGS)

quick: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -m "$(ORDINARY) and not slow" $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find op_builder/csrc tests/kernels \( -name '*.cpp' -o -name '*.h' \) -exec $(BIN)/clang-format --dry-run --Werror {} +

tools: $(TOOLS:%=.venv-%/.installed) $(TOOLS:%=.cache/liger-%/.installed)

torch: $(VENV)/.torch-$(TORCH_BUILD)

# torch goes first and alone. Left to itself, pip takes PyPI's build: gigabytes of CUDA, beside which torch_npu aborts.
$(VENV)/.torch-$(TORCH_BUILD): constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing $(TORCH)"
	@$(BIN)/python -m pip install --no-deps '$(TORCH)' 2>$(VENV)/torch.log || { \
		echo "pip's own sources did not give $(TORCH) ($(VENV)/torch.log says why). Trying $(TORCH_INDEX)"; \
		$(BIN)/python -m pip install --no-deps --index-url '$(TORCH_INDEX)' '$(TORCH)'; } || { \
		echo "Could not install $(TORCH). Set TORCH_INDEX to an index that has it, or TORCH_BUILD=pypi for" \
			"PyPI's CUDA build, which serves all but make test-ascend." >&2; exit 1; }
	rm -f $(VENV)/.torch-*
	touch $@

$(VENV)/.demo-installed: $(VENV)/.torch-$(TORCH_BUILD) pyproject.toml setup.py
	$(INSTALL) --editable '.[plot]'
	touch $@

$(VENV)/.hf-installed: $(VENV)/.demo-installed
	$(INSTALL) --editable '.[plot,hf]'
	touch $@

$(VENV)/.dev-installed: $(VENV)/.demo-installed
	$(INSTALL) --editable '.[plot,hf,dev]'
	touch $(VENV)/.hf-installed $@

# PyPI's torch 2.7.1 for x86-64 brings gigabytes of CUDA with it. pybind11 is the version that torch's wheels bundle.
define create-with-torch27
	@command -v micromamba >/dev/null || { echo "This target takes torch 2.7.1 from conda-forge with micromamba," \
		"which is not on PATH. Install micromamba and run it again." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix '$(abspath $(@D))' --override-channels --channel conda-forge \
		python=$(1) 'pytorch=2.7.1=cpu_generic*$(2)' pybind11=2.13.6 pip uv $(3)
endef

# Into such an environment. uv takes seconds where pip takes minutes.
UV_INSTALL = DS_ACCELERATOR=cpu $(@D)/bin/uv pip install --quiet --python $(@D)/bin/python

$(OLDEST)/.created: tests/oldest/constraints.txt
	$(call create-with-torch27,3.10)
	touch $@

$(OLDEST)/.installed: $(OLDEST)/.created pyproject.toml setup.py
	$(UV_INSTALL) --constraint tests/oldest/constraints.txt --editable . hypothesis pytest pytest-timeout safetensors
	touch $@

# transformers needs Python 3.11, so the oldest environment will not do. conda-forge's builds after the one that ends
# in _2 contain pybind11 3, beside which torch_npu crashes.
$(TORCH27)/.created:
	$(call create-with-torch27,3.11,_2)
	touch $@

$(TORCH27)/.installed: $(TORCH27)/.created constraints.txt pyproject.toml setup.py
	sed 's/^torch==.*/torch==2.7.1/' constraints.txt > $(@D)/constraints.txt
	$(UV_INSTALL) --constraint $(@D)/constraints.txt --editable '.[hf]' pytest pytest-timeout
	touch $@

# PyPI's torchvision, which LLaMA-Factory needs, does not import beside torch's CPU build.
$(TOOLS:%=.venv-%/.installed): .venv-%/.installed: constraints.txt pyproject.toml setup.py
	$(call create-with-torch27,$(or $(PYTHON_$*),3.11),_2,$(CONDA_$*))
	$(UV_INSTALL) --editable '.[hf]' $(PIP_$*) pytest pytest-timeout
	touch $@

# Beside each tool's environment, so that only Liger's tests see Triton, which the others would import for nothing.
$(TOOLS:%=.cache/liger-%/.installed): .cache/liger-%/.installed: .venv-%/.installed
	rm -rf $(@D)
	$(<D)/bin/uv pip install --quiet --python $(<D)/bin/python --no-deps --target $(@D) $(PIP_LIGER)
	touch $@
