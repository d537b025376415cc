"""What is measured: one dropless layer of SwiGLU experts in several shapes and settings, or whole training steps."""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any

# The implementations' names. OURS is our layer with its default settings.
OURS, BLOCKING, FUSED = "ds_moe_npu", "ds_moe_npu blocking", "ds_moe_npu fused"
STOCK, AUTOEP, TRANSFORMERS, VENDOR = "stock", "AutoEP", "transformers", "vendor's sequence"
# In a whole step TRANSFORMERS has all experts on every rank, and this is its own expert parallelism.
TRANSFORMERS_EP = "transformers EP"
# A baseline only where it is installed. If its values are wrong it gets no time, and the run goes on.
ZENTORCH = "zentorch"

# A product of two square matrices, which shows the device's peak.
DENSE = "dense"
SEQUENCE = 256  # a whole step's tokens come in sequences of at most this length
PHASES = ("forward", "backward", "optimizer")
DTYPES = ("bfloat16", "float32")


def pipelined(chunks: int) -> str:
    """The name of our layer with that many chunks."""
    return f"{OURS} pipelined, {chunks} chunk{'s' * (chunks > 1)}"


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    width: int
    experts: int
    k: int

    def __post_init__(self) -> None:
        if self.k > self.experts:
            raise ValueError(f"K is {self.k}, more than the {self.experts} experts")


@dataclass(frozen=True)
class Step:
    """A whole training step of a Qwen3-MoE."""

    layers: int
    zero_stage: int = 2
    lora: bool = False  # on the experts, with everything else frozen
    recomputed: bool = False  # each layer, by non-reentrant checkpointing


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    dtype: str = "bfloat16"
    skewed: bool = False
    decode: bool = False  # forward only, in eval mode
    ranks: int = 1
    slow_link: bool = False
    chunks: tuple[int, ...] = ()  # the pipeline is also timed with each of these
    tuning: bool = False  # on the launcher's ranks, to find the best settings
    prefill: bool = False  # forward only like `decode`, but with as many tokens as in training
    step: Step | None = None  # in place of one layer

    def __post_init__(self) -> None:
        if self.shape.experts % self.ranks:
            raise ValueError(
                f"{self.name} has {self.ranks} ranks, which cannot share {self.shape.experts} experts. "
                "The number of ranks must divide the number of experts."
            )
        tokens = self.shape.tokens
        if self.step and (tokens == 1 or tokens % min(tokens, SEQUENCE)):
            raise ValueError(
                f"{self.name} cannot cut {tokens} tokens into sequences. "
                f"Give it 2 to {SEQUENCE} tokens, or a multiple of {SEQUENCE}."
            )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Case":
        """The case that `dataclasses.asdict` has made these fields of. Other keys are ignored."""
        own = {name: fields[name] for name in cls.__dataclass_fields__}
        step = own["step"] and Step(**own["step"])
        return cls(**{**own, "shape": Shape(**own["shape"]), "chunks": tuple(own["chunks"]), "step": step})

    @property
    def training(self) -> bool:
        return not (self.decode or self.prefill)

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The `moe_npu` section of each implementation that is our layer."""
        if self.ranks == 1 or self.step:
            return {OURS: {}}
        return {
            OURS: {},
            BLOCKING: {"schedule": "blocking"},
            **{pipelined(chunks): {"schedule": "pipelined", "chunks": chunks} for chunks in self.chunks},
            **({FUSED: {"schedule": "fused"}} if self.tuning else {}),
        }

    @property
    def baselines(self) -> tuple[str, ...]:
        if self.step:
            # AutoEP renames the weights that the adapters target, and peft cannot adapt transformers' sharded ones.
            return (TRANSFORMERS,) if self.step.lora else (TRANSFORMERS, AUTOEP, TRANSFORMERS_EP)
        if self.tuning:
            return STOCK, AUTOEP, VENDOR
        if self.ranks == 1 and not self.training and importlib.util.find_spec("zentorch"):
            return STOCK, AUTOEP, TRANSFORMERS, ZENTORCH
        return STOCK, AUTOEP, TRANSFORMERS

    def needs(self, implementation: str) -> bool:
        """Whether the case has no result without this implementation."""
        return not self.tuning and implementation in (OURS, BLOCKING)

    @property
    def operations(self) -> int:
        """Floating-point operations in one rank's expert matmuls."""
        shape = self.shape
        return (18 if self.training else 6) * shape.tokens * shape.k * shape.hidden * shape.width

    def resized(self, shape: Shape) -> "Case":
        """This case in another shape. A decoding case keeps its number of tokens."""
        return replace(self, shape=replace(shape, tokens=self.shape.tokens) if self.decode else shape)


FINE = Shape(tokens=2048, hidden=1024, width=384, experts=64, k=8)

# These run unless others are named.
STANDARD = {
    case.name: case
    for case in (
        Case("fine", FINE),
        Case("skewed", FINE, skewed=True),
        Case("coarse", Shape(tokens=2048, hidden=512, width=1792, experts=8, k=2)),
        Case("fine-fp32", FINE, dtype="float32"),
        # No power of two, yet rows of whole 16-byte units, without which the baselines' grouped matmul does not run.
        Case("odd", Shape(tokens=2100, hidden=1000, width=360, experts=60, k=7)),
        *(Case(f"decode-{tokens}", replace(FINE, tokens=tokens), decode=True) for tokens in (1, 8, 64)),
        Case("loopback", FINE, ranks=2),
        Case("slow-link", FINE, ranks=2, slow_link=True),
    )
}

CASES = STANDARD | {
    case.name: case
    for case in (
        Case("prefill", FINE, prefill=True),
        Case("step-full", FINE, ranks=2, step=Step(layers=2)),
        Case("step-lora", FINE, ranks=2, step=Step(layers=2, lora=True)),
        Case("step-recomputed", FINE, ranks=2, step=Step(layers=2, recomputed=True)),
        Case("step-zero3", FINE, ranks=2, step=Step(layers=2, zero_stage=3)),
        # So thin that only the host's work for each layer counts.
        Case("step-deep", Shape(tokens=128, hidden=64, width=32, experts=128, k=8), ranks=2, step=Step(layers=12)),
    )
}
