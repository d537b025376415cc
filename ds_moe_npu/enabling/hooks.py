"""Wrapping the calls by which a model is loaded and trained.

Under `ds_moe_npu run` this happens as Python starts, in launchers too, and before a tool has chosen its devices. So
nothing heavy is imported here: a library is wrapped when the program imports it, and we load when it is first called.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from ds_moe_npu.enabling import config_from_run

if TYPE_CHECKING:
    from ds_moe_npu.config import ConfigLike

_config: Any = None


def enable(config: "ConfigLike") -> None:
    """From here on in this process, convert every model that has experts. Other models are left alone.

    transformers' `from_pretrained`, of any class, reads only this rank's experts, every Trainer has `MoECallback`, and
    `deepspeed.initialize` is ours. The Auto classes prefer transformers' own MoE classes to a folder's remote code.
    With an `ep_size` above 1, training while nothing is converted is an error. A later call replaces the config.

    Args:
        config: a ds_config with a `moe_npu` section, as anything that `MoEConfig.load` takes. The ZeRO stage is that of
            `TrainingArguments`, once those have been made.
    """
    from ds_moe_npu.config import read_with_section

    _install(read_with_section(config))


def start() -> None:
    """What Python runs as it starts under `ds_moe_npu run`, which has checked the config."""
    if config := config_from_run():
        _install(config)


def _install(config: Any) -> None:
    global _config
    first, _config = _config is None, config
    if first:
        register_post_import_hook(_wrap_config, "transformers.models.auto.configuration_auto")
        register_post_import_hook(_wrap_loading, "transformers.modeling_utils")
        register_post_import_hook(_wrap_trainer, "transformers.trainer")
        register_post_import_hook(_wrap_initialize, "deepspeed")
        register_post_import_hook(_wrap_llamafactory, "llamafactory.model.patcher")


def _wrap_config(module: ModuleType) -> None:
    stock = module.AutoConfig.from_pretrained.__func__

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        from ds_moe_npu.utils.model_configs import read_config

        return read_config(stock, *args, **kwargs)

    module.AutoConfig.from_pretrained = classmethod(call)


def _wrap_loading(module: ModuleType) -> None:
    # A true classmethod, since ms-swift takes its `__func__`.
    stock = module.PreTrainedModel.from_pretrained.__func__
    module.PreTrainedModel.from_pretrained = classmethod(_deferred("from_pretrained", stock))


def _wrap_trainer(module: ModuleType) -> None:
    module.Trainer.__init__ = _deferred("trainer", module.Trainer.__init__)
    module.Trainer.train = _deferred("train", module.Trainer.train)


def _wrap_initialize(module: Any) -> None:
    module.initialize = _deferred("initialize", module.initialize)


def _wrap_llamafactory(module: Any) -> None:
    """LLaMA-Factory refuses compressed-tensors' formats under ZeRO-3, not knowing that we dequantise them."""
    stock = module.configure_quantization

    def configure(config: Any, *args: Any, **kwargs: Any) -> None:
        from ds_moe_npu.utils.model_configs import is_moe_type

        method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        if method != "compressed-tensors" or not is_moe_type(config.to_dict()):
            stock(config, *args, **kwargs)

    module.configure_quantization = configure


def _deferred(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        from ds_moe_npu.enabling import calls

        return getattr(calls, name)(_config, stock, *args, **kwargs)

    return call
