"""The engine has no hooks, so methods of the one engine object are wrapped. A wrapper that it passes by is noticed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ds_moe_npu.log import warn_once
from ds_moe_npu.private import DEEPSPEED

_REACHED = "_moe_npu_reached"


def is_wrapped(engine: Any) -> bool:
    return _REACHED in vars(engine)


def wrap(engine: Any, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Each of these methods, which are in DeepSpeed's table, becomes `wrapper(engine, method, *args, **kwargs)`."""
    reached = vars(engine).setdefault(_REACHED, set())

    def call(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        reached.add(name)
        return wrappers[name](engine, method, *args, **kwargs)

    for name in wrappers:
        if hasattr(engine, name):
            method = DEEPSPEED.get(name, engine)
            setattr(engine, name, functools.update_wrapper(functools.partial(call, name, method), method))
        elif DEEPSPEED.offers(name):
            warn_once(DEEPSPEED.lacks(name))


def confirm(engine: Any, name: str, *, vital: bool) -> None:
    """The engine should have called this method by now. If not, warn; or raise, if this model cannot do without it."""
    if name in vars(engine)[_REACHED]:
        return
    problem = DEEPSPEED.skips(name) if hasattr(engine, name) else DEEPSPEED.lacks(name)
    if vital:
        raise RuntimeError(problem)
    warn_once(problem)
