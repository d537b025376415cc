"""What is measured: one dropless layer of SwiGLU experts, in several shapes and settings."""

from dataclasses import dataclass, replace
from typing import Any

# The contenders' names. OURS is our layer with its default settings.
OURS, BLOCKING, FUSED = "ds_moe_npu", "ds_moe_npu blocking", "ds_moe_npu fused"
STOCK, AUTOEP, TRANSFORMERS, VENDOR = "stock", "AutoEP", "transformers", "vendor's sequence"

# The yardstick is a product of two square matrices.
DENSE = "dense"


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

    def __post_init__(self) -> None:
        if self.shape.experts % self.ranks:
            raise ValueError(
                f"{self.name} has {self.ranks} ranks, which cannot share {self.shape.experts} experts. "
                "The number of ranks must divide the number of experts."
            )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Case":
        """The case that `dataclasses.asdict` has made these fields of. Other keys are ignored."""
        own = {name: fields[name] for name in cls.__dataclass_fields__}
        return cls(**{**own, "shape": Shape(**own["shape"]), "chunks": tuple(own["chunks"])})

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The `moe_npu` section of each contender that is our layer."""
        if self.ranks == 1:
            return {OURS: {}}
        return {
            OURS: {},
            BLOCKING: {"schedule": "blocking"},
            **{pipelined(chunks): {"schedule": "pipelined", "chunks": chunks} for chunks in self.chunks},
            **({FUSED: {"schedule": "fused"}} if self.tuning else {}),
        }

    @property
    def peers(self) -> tuple[str, ...]:
        return STOCK, AUTOEP, VENDOR if self.tuning else TRANSFORMERS

    def needs(self, contender: str) -> bool:
        """Whether the case has no result without this contender."""
        return not self.tuning and contender in (OURS, BLOCKING)

    @property
    def operations(self) -> int:
        """Floating-point operations in one rank's expert matmuls."""
        shape = self.shape
        return (6 if self.decode else 18) * shape.tokens * shape.k * shape.hidden * shape.width

    def resized(self, shape: Shape) -> "Case":
        """This case in another shape. A decoding case keeps its number of tokens."""
        return replace(self, shape=replace(shape, tokens=self.shape.tokens) if self.decode else shape)


FINE = Shape(tokens=2048, hidden=1024, width=384, experts=64, k=8)

CASES = {
    case.name: case
    for case in (
        Case("fine", FINE),
        Case("skewed", FINE, skewed=True),
        Case("coarse", Shape(tokens=2048, hidden=512, width=1792, experts=8, k=2)),
        Case("fine-fp32", FINE, dtype="float32"),
        # No power of two, yet rows of whole 16-byte units, without which the peers' grouped matmul does not run.
        Case("odd", Shape(tokens=2100, hidden=1000, width=360, experts=60, k=7)),
        *(Case(f"decode-{tokens}", replace(FINE, tokens=tokens), decode=True) for tokens in (1, 8, 64)),
        Case("loopback", FINE, ranks=2),
        Case("slow-link", FINE, ranks=2, slow_link=True),
    )
}
