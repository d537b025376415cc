"""Showing the probe two kinds of call that torch hides from it: of an `autograd.Function`, and of TorchScript."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import handle_torch_function

from ds_moe_npu.experts.formula import NotAnMLP

_patching = threading.RLock()
# A graph lists all arguments by position, but Python takes the last one of these by name only.
_LAST_BY_NAME = {"add": "alpha", "sub": "alpha", "rsub": "alpha", "gelu": "approximate"}


def apply_function(function: type, *args: Any) -> Any:
    """What the probe sees for `function.apply(*args)`."""
    return handle_torch_function(apply_function, (), function, *args)


def call_script(script: Any, *args: Any) -> Any:
    """What the probe sees for `script(*args)`."""
    return handle_torch_function(call_script, (), script, *args)


@contextlib.contextmanager
def opaque_calls_shown() -> Iterator[None]:
    """Inside, and in this thread alone, they become calls of the two functions above."""
    thread, script_type = threading.get_ident(), torch.jit.ScriptFunction
    # Programs keep `Function.apply` under names of their own, so it is caught where it passes the call on.
    base: Any = torch.autograd.Function.__base__

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return apply_function(function, *args, **kwargs)
        return super(base, function).apply(*args, **kwargs)

    def call(script: Any, *args: Any, **kwargs: Any) -> Any:
        return (call_script if threading.get_ident() == thread else plain_call)(script, *args, **kwargs)

    with _patching:
        plain_call = vars(script_type)["__call__"]
        with _class_attribute(base, "apply", classmethod(apply)), _class_attribute(script_type, "__call__", call):
            yield


@contextlib.contextmanager
def _class_attribute(cls: type, name: str, value: Any) -> Iterator[None]:
    before = vars(cls).get(name)
    setattr(cls, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(cls, name)
        else:
            setattr(cls, name, before)


def interpret(script: Any, args: Any, call: Callable[[str, Any, dict[str, Any]], Any]) -> Any:
    """Follow a scripted function that has no branches, giving each of its operations to `call`."""
    graph = script.inlined_graph
    values = {given.unique(): argument for given, argument in zip(graph.inputs(), args, strict=True)}
    for node in graph.nodes():
        space, _, name = node.kind().partition("::")
        if node.kind() == "prim::Constant":
            result = node.output().toIValue()
        elif space == "aten":
            inputs = [values[given.unique()] for given in node.inputs()]
            keyword = _LAST_BY_NAME.get(name.rstrip("_"))
            result = call(name, inputs[:-1], {keyword: inputs[-1]}) if keyword else call(name, inputs, {})
        else:
            raise NotAnMLP(f"has TorchScript with {node.kind()}")
        values[node.output().unique()] = result
    return values[next(graph.outputs()).unique()]
