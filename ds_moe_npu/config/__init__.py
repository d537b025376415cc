"""The `moe_npu` section of a ds_config: its keys, their defaults and their limits."""

import difflib
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ds_moe_npu.config.source import Source, entries, named_on_command_line, read_ds_config
from ds_moe_npu.utils.log import inform_once, warn_once

SECTION = "moe_npu"
# The scalar arguments of DeepSpeed's MoE, in its order.
MOE_ARGUMENTS = (
    "hidden_size",
    "num_experts",
    "ep_size",
    "k",
    "capacity_factor",
    "eval_capacity_factor",
    "min_capacity",
    "use_residual",
    "noisy_gate_policy",
    "drop_tokens",
    "use_rts",
    "use_tutel",
    "enable_expert_tensor_parallelism",
    "top2_2nd_expert_sampling",
)
_TRANSFORMERS_KEYS = ("skip_padding", "lora_experts", "expert_bits")
# Keys that can still change once a layer is built.
RUNTIME_KEYS = ("backend", "overlap", "schedule", "chunks", "spare_experts", "decode", *_TRANSFORMERS_KEYS)
MAX_EXPERTS = 16384
# A ds_config may give these for the whole model. A layer that needs one of them and lacks it says so itself.
_MODEL_SIZES = ("hidden_size", "intermediate_size")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Balance = Literal["aux_loss", "sequence", "bias", "none"]


def _one_or_several(value: Any) -> Any:
    """Lists that mean the same become equal, and a list of one is that one."""
    given = list(value) if isinstance(value, list | tuple) else [value]
    known = tuple(way for way in get_args(Balance) if way in given)
    if not given or len(known) != len(given) or ("none" in known and known[1:]):
        raise ValueError("it should be 'aux_loss', 'sequence', 'bias' or 'none', or list some of the first three once")
    return known if known[1:] else known[0]


Number = BeforeValidator(_not_a_flag)
Width = Annotated[int, Field(ge=1, le=65535), Number]
Factor = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
S = TypeVar("S", bound="Section")


class Section(BaseModel):
    """A set of keys whose errors name the key, its value and the way out."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls: type[S], values: Any) -> S:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ValueError("\n".join(cls._describe(problem) for problem in error.errors())) from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join([SECTION, *map(str, problem["loc"])])
        if problem["type"] == "extra_forbidden":
            owner = cls
            for part in problem["loc"][:-1]:
                owner = get_args(owner.model_fields[part].annotation)[0]
            for home, section in _HOMES.items():
                if problem["loc"][-1] in section.model_fields:
                    return f"{key} is in the wrong place. It belongs directly in {home}."
            return f"{key} is not a key. The nearest is {_nearest(problem['loc'][-1], owner.model_fields)!r}."
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "model_type":
            reason = "it should be an object with keys"
        return f"{key} is {problem['input']!r}, but {reason}."


class DecodeConfig(Section):
    """`moe_npu.decode`: the low-latency exchange that layers use inside `decoding`."""

    max_tokens_per_rank: Annotated[int, Field(ge=1, le=4096), Number] = 128
    quantize: bool = False


class RouterConfig(Section):
    """`moe_npu.router`: plain top-k routing in place of DeepSpeed's rules."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False), Number] = 1.0
    num_groups: Annotated[int, Field(ge=1), Number] | None = None
    top_groups: Annotated[int, Field(ge=1), Number] | None = None
    balance: Annotated[Balance | tuple[Balance, ...], BeforeValidator(_one_or_several)] = "aux_loss"
    bias_update_rate: Factor = 0.001
    z_loss: Factor = 0.0

    def balances_by(self, way: Balance) -> bool:
        return way == self.balance if isinstance(self.balance, str) else way in self.balance

    def _check(self, experts: int, k: int) -> None:
        groups, top = self.num_groups, self.top_groups
        if groups is None and top is None:
            return
        if groups is None or top is None:
            raise ValueError(f"{SECTION}.router.num_groups and top_groups go together. Set both or neither.")
        require_divisor("router.num_groups", groups, experts, f"num_experts, {experts}")
        fewest = -(-k * groups // experts)
        if not fewest <= top <= groups:
            raise ValueError(
                f"{SECTION}.router.top_groups is {top}, but k={k} experts must come from that many of the {groups} "
                f"groups. Use {fewest} to {groups}."
            )


class MoEConfig(Section):
    """The `moe_npu` section of a ds_config. Every key is optional; docs/configuration.md describes them."""

    hidden_size: Width | None = None
    num_experts: Annotated[int, Field(ge=1, le=MAX_EXPERTS), Number] = 1
    ep_size: Annotated[int, Field(ge=1), Number] = 1
    k: Annotated[int, Field(ge=1, le=512), Number] = 1
    capacity_factor: Factor = 1.0
    eval_capacity_factor: Factor = 1.0
    min_capacity: Annotated[int, Field(ge=0), Number] = 4
    use_residual: bool = False
    noisy_gate_policy: Literal["None", "Jitter", "RSample"] | None = None
    drop_tokens: bool = True
    use_rts: bool = True
    use_tutel: bool = False
    enable_expert_tensor_parallelism: bool = False
    top2_2nd_expert_sampling: bool = True

    intermediate_size: Width | None = None
    shared_intermediate_size: Width | None = None
    backend: Literal["ascend", "cpu", "cuda", "torch"] | None = None
    overlap: bool = True
    schedule: Literal["blocking", "pipelined", "fused"] | None = None
    chunks: Annotated[int, Field(ge=1, le=16), Number] | None = None
    spare_experts: Annotated[int, Field(ge=0, le=16), Number] = 0
    router: RouterConfig | None = None
    decode: DecodeConfig | None = None
    skip_padding: bool | None = None
    lora_experts: bool = False
    expert_bits: Literal[8, 4] | None = None

    def model_post_init(self, _context: Any) -> None:
        # The default changes, but the key still counts as not given.
        if self.router is not None and "drop_tokens" not in self.model_fields_set:
            vars(self)["drop_tokens"] = False

    @model_validator(mode="after")
    def _one_schedule(self) -> "MoEConfig":
        if not self.overlap and self.schedule not in (None, "blocking"):
            raise ValueError(f"overlap false means blocking, and schedule is {self.schedule!r}. Remove one of them")
        if self.spare_experts and not (self.overlap and self.schedule in (None, "pipelined")):
            other = f"schedule is {self.schedule!r}" if self.overlap else "overlap is false"
            raise ValueError(f"spare_experts needs the pipelined schedule, and {other}. Remove one of them")
        return self

    @property
    def may_overlap(self) -> bool:
        return self.overlap and self.schedule != "blocking"

    @classmethod
    def load(cls, config: "ConfigLike") -> "MoEConfig":
        """The section of a whole ds_config: a dict, a path, JSON text or base64. A `MoEConfig` is returned as it is."""
        return load_section(config)

    def _check_outside(self, whole: Mapping[str, Any], overridden: Collection[str]) -> None:
        """Refuse settings that were meant for this section. DeepSpeed ignores them too, so they would be lost."""
        for keys, value in entries(whole):
            if (
                keys[1:]
                and keys[-1] == SECTION
                and isinstance(value, Mapping | MoEConfig)
                and value != whole.get(SECTION)
            ):
                raise ValueError(f"The ds_config has {'.'.join(keys)}. Move {SECTION!r} to the top level.")
        if lost := [key for key, value in whole.items() if key not in overridden and self._would_change(key, value)]:
            raise ValueError(
                f'These keys belong inside a section: {{"{SECTION}": {{...}}}}. Found {lost} at the top level of the '
                "ds_config. Move them, or give the section the same values. Keys that are not meant for it may stand "
                "in any other section."
            )

    def _would_change(self, key: str, value: Any) -> bool:
        """A key with a value that we would not take, such as "backend": "nccl", is another tool's."""
        if key not in type(self).model_fields or key in _MODEL_SIZES or value is None:
            return False
        try:
            return getattr(self.parse({key: value}), key) != getattr(self, key)
        except ValueError:
            return False

    def given(self) -> dict[str, Any]:
        """The keys that were set, with their values."""
        return {key: getattr(self, key) for key in type(self).model_fields if key in self.model_fields_set}

    def for_layer(self, arguments: Mapping[str, Any]) -> "MoEConfig":
        """This section with one layer's own arguments on top. Only now can keys be checked against each other."""
        given = self.given()
        merged = self.parse({**given, **arguments})
        for key in arguments:
            if key in given and given[key] != getattr(merged, key):
                inform_once(f"a layer's own {key}={arguments[key]!r} overrides {SECTION}.{key}={given[key]!r}")
        for key in _TRANSFORMERS_KEYS:
            if getattr(merged, key):
                warn_once(f"{SECTION}.{key} applies to converted transformers models, and not to an NPUMoE.")
        experts = merged.num_experts
        if merged.k > experts:
            raise ValueError(f"{SECTION}.k is {merged.k}, but num_experts is only {experts}. Use 1 to {experts}.")
        require_divisor("ep_size", merged.ep_size, experts, f"num_experts, {experts}")
        if merged.router is not None:
            merged.router._check(experts, merged.k)
            if merged.noisy_gate_policy not in (None, "None"):
                raise ValueError(
                    f"{SECTION}.noisy_gate_policy is {merged.noisy_gate_policy!r}, but {SECTION}.router adds no noise. "
                    "Remove one of them."
                )
        return merged


ConfigLike = MoEConfig | Source
_HOMES: dict[str, type[Section]] = {
    SECTION: MoEConfig,
    f"{SECTION}.router": RouterConfig,
    f"{SECTION}.decode": DecodeConfig,
}


def load_section(config: ConfigLike, overridden: Collection[str] = ()) -> MoEConfig:
    """`MoEConfig.load`. Keys that the layers set for themselves may stand at the top level, for the script to read."""
    if isinstance(config, MoEConfig):
        return config
    whole = read_ds_config(config)
    for key in whole:
        if key != SECTION and _resembles_section(str(key)):
            raise ValueError(f"The ds_config has a section {key!r}. The nearest valid name is {SECTION!r}.")
    if whole and all(key in MoEConfig.model_fields for key in whole):
        raise ValueError(f'These keys belong inside a section: {{"{SECTION}": {{...}}}}. Found {list(whole)}.')
    section = whole.get(SECTION)
    loaded = section if isinstance(section, MoEConfig) else MoEConfig.parse({} if section is None else section)
    loaded._check_outside(whole, overridden)
    return loaded


def read_with_section(config: ConfigLike) -> dict[str, Any]:
    """The whole ds_config, checked, where its only purpose is to bring the section."""
    whole = {SECTION: config} if isinstance(config, MoEConfig) else read_ds_config(config)
    load_section(whole, MOE_ARGUMENTS)
    if whole.get(SECTION) is None:
        raise ValueError(f'The ds_config has no {SECTION} section. Add one, such as "{SECTION}": {{"ep_size": 8}}.')
    return whole


def find_config(config: ConfigLike | None, overridden: Collection[str] = ()) -> MoEConfig:
    """The section for a new layer. The engine never hands its config to a module, hence the command line."""
    if config is not None:
        origin = "the config argument"
    elif (config := named_on_command_line(sys.argv[1:])) is not None:
        origin = f"{config if len(config) < 200 else 'the ds_config'}, named on the command line"
    else:
        config, origin = {}, "the defaults (no config argument, no --deepspeed_config)"
    section = load_section(config, overridden)
    inform_once(f"{SECTION} settings come from {origin}")
    return section


def require_divisor(key: str, value: int, total: int, what: str) -> None:
    """Raise unless the key's `value` divides `total`, which the error calls `what`."""
    if total % value:
        *rest, last = (str(divisor) for divisor in range(1, total + 1) if total % divisor == 0)
        choices = f"{', '.join(rest)} or {last}" if rest else last
        raise ValueError(f"{SECTION}.{key} is {value}, which does not divide {what}. Use {choices}.")


def _nearest(key: object, keys: Iterable[str]) -> str:
    return difflib.get_close_matches(str(key).lower(), list(keys), n=1, cutoff=0)[0]


def _resembles_section(key: str) -> bool:
    letters = re.sub("[^a-z]", "", key.lower())
    return bool(difflib.get_close_matches(letters, ["moenpu", "npumoe", "dsmoenpu"], cutoff=0.8))
