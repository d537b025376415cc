"""Making other libraries count a converted model's parameters, and so its FLOPs, as those of the whole model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from ds_moe_npu.engine.shards import sharded_weights
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.hf.expert_bits import packed_matrix
from ds_moe_npu.utils.patching import replaced

# The functions that add up `numel()`, each under the module in which its caller looks it up.
_COUNTERS = {
    "transformers.modeling_utils": "ModuleUtilsMixin.num_parameters",
    "transformers.trainer": "get_model_param_count",
    "peft.peft_model": "PeftModel.get_nb_trainable_parameters",
    "llamafactory.model.loader": "count_parameters",
    "swift.utils.transformers_utils": "get_n_params_grads",
}


@functools.cache
def count_whole_models() -> None:
    """Wrap each of the counters, now or when its module is imported."""
    for module_name, name in _COUNTERS.items():
        wrapt.register_post_import_hook(functools.partial(_wrap, name), module_name)


def _wrap(name: str, module: Any) -> None:
    if hasattr(module, name.partition(".")[0]):
        wrapt.wrap_function_wrapper(module, name, _count)


def _count(count: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    """Call the counter while the model lists meta tensors of the whole shapes in place of its shards."""
    model = next(each for each in (instance, *args, *kwargs.values()) if isinstance(each, nn.Module))
    shapes = {weight.parameter: weight.whole_shape for weight in sharded_weights(model).values()}
    for block in blocks(model).values():
        for name, stack in block.meta_stacks().items():
            if packed := packed_matrix(block, name):
                shapes |= {packed.codes: stack.shape, packed.scales: (0,)}
    if not shapes:
        return count(*args, **kwargs)
    stock = model.named_parameters

    def named_parameters(*args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        for name, weight in stock(*args, **kwargs):
            if shape := shapes.get(weight) or getattr(weight, "ds_shape", None):  # ZeRO-3 partitions the others
                yield name, torch.empty(shape, dtype=weight.dtype, device="meta", requires_grad=weight.requires_grad)
            else:
                yield name, weight

    with replaced(model, "named_parameters", named_parameters):
        return count(*args, **kwargs)
