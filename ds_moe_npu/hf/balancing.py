"""Moving the correction bias of transformers' routers, which transformers itself leaves as it was loaded."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ds_moe_npu.config import RouterConfig
from ds_moe_npu.engine import zero3
from ds_moe_npu.engine.balancing import Balancer, apply_keeping_fp32
from ds_moe_npu.engine.shards import is_converted
from ds_moe_npu.experts.module import is_from_transformers, outermost_path
from ds_moe_npu.hf.compute import on_meta
from ds_moe_npu.kernels.indices import count_ids

_NAMES = ("e_score_correction_bias", "expert_bias")


class CorrectionBias(Balancer):
    """Moves one router's bias. The experts hold it as `balancer`, since they see the router's choices.

    `block` is the module that contains both the router and the experts.
    """

    def __init__(self, block: nn.Module, rules: RouterConfig) -> None:
        self._block, self.rules = block, rules
        self._locate()

    def home(self) -> tuple[nn.Module, str]:
        return self._home

    def _locate(self) -> None:
        """Make the bias an fp32 buffer. The engine would round a Parameter to 16 bits, and ZeRO-3 partition it."""
        module, name = self._home = _only_bias(self._block)
        if isinstance(bias := getattr(module, name), nn.Parameter):
            with zero3.gathered(bias):
                bias = bias.detach().clone()
        delattr(module, name)
        module.register_buffer(name, bias.float())
        vars(module)["_apply"] = functools.partial(_apply, module, name)

    def expect_steps(self) -> None:
        self._locate()  # PEFT may have copied the router since.
        super().expect_steps()

    @torch.compiler.disable
    def note_choices(self, ids: Tensor) -> None:
        self.note_load(count_ids(ids, self.current_bias().numel()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "step_load": 0, "is_stepped": False}


def check_keys(rules: RouterConfig) -> None:
    if refused := [f"moe_npu.router.{key}" for key in sorted(rules.model_fields_set - {"balance", "bias_update_rate"})]:
        raise ValueError(
            f"A Hugging Face model keeps its own router, so remove {', '.join(refused)}. "
            "The keys for it are balance and bias_update_rate."
        )
    if rules.balance not in ("bias", "none"):
        raise ValueError(
            f"moe_npu.router.balance is {rules.balance!r}, but a Hugging Face model computes its own loss. Use 'bias' "
            "to move its routers' correction bias, or remove moe_npu.router."
        )


def check_model(model: nn.Module, rules: RouterConfig | None, *, alone: bool) -> None:
    """Raise if a bias does not fit its experts, or with `alone` if no layer has one. A hash router has none."""
    if rules is None or not rules.balances_by("bias"):
        return
    layers = list(_with_a_bias(model))
    if alone and not layers:
        raise ValueError(
            f"moe_npu.router.balance is 'bias', but no router of {type(model).__name__} has a correction bias "
            f"({' or '.join(_NAMES)}). Remove moe_npu.router, and use the model's own auxiliary loss."
        )
    for experts, block in layers:
        bias = getattr(*_only_bias(block))
        count = experts.num_experts if is_converted(experts) else len(on_meta(experts.down_proj))
        if (size := on_meta(bias).numel()) != count:
            raise ValueError(
                f"moe_npu.router.balance is 'bias', but {type(block).__name__} has {size} biases for {count} experts. "
                "Remove moe_npu.router."
            )


def apply_rules(model: nn.Module, rules: RouterConfig | None) -> None:
    """Give the layers a balancer, update it or remove it. With None, they stay as they are."""
    if rules is None:
        return
    for experts, block in _with_a_bias(model):
        if not rules.balances_by("bias"):
            vars(experts).pop("balancer", None)
        elif "balancer" in vars(experts):  # An engine may know of it by now.
            experts.balancer.rules = rules
        else:
            vars(experts)["balancer"] = CorrectionBias(block, rules)


def _with_a_bias(model: nn.Module) -> Iterator[tuple[Any, nn.Module]]:
    """The experts of each layer that has a correction bias, with the module that contains them and their router."""
    for path, experts in model.named_modules():
        if path and is_from_transformers(experts):
            block = model.get_submodule(outermost_path(path).rpartition(".")[0])
            if _biases(block):
                yield experts, block


def _biases(block: nn.Module) -> list[str]:
    return [path for path, _ in (*block.named_buffers(), *block.named_parameters()) if path.split(".")[-1] in _NAMES]


def _only_bias(block: nn.Module) -> tuple[nn.Module, str]:
    if len(paths := _biases(block)) != 1:
        raise ValueError(
            f"moe_npu.router.balance is 'bias', but {type(block).__name__} has the biases {paths}, and not one. If "
            "PEFT has copied the router, take it out of modules_to_save. Otherwise remove moe_npu.router."
        )
    owner, _, name = paths[0].rpartition(".")
    return block.get_submodule(owner), name


def _apply(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> nn.Module:
    return apply_keeping_fp32(module, name, functools.partial(type(module)._apply, module), *args, **kwargs)
