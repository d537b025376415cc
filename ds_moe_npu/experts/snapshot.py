"""Noticing, cheaply enough for every forward pass, that anything about a module tree has changed."""

import operator
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

from ds_moe_npu.experts.state import State

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
# Their forward reads no attribute but the parameters. The number is how many they have unless someone adds one.
_PLAIN: dict[type, int] = {
    type(module): len(vars(module)) for module in (nn.Linear(1, 1, device="meta"), nn.SiLU(), nn.ReLU())
}


class Snapshot:
    """The identity of the modules' classes, parameters, children and attributes, and of what those contain.

    It holds live views, so that a check is a few passes at C speed. Tensor values are not watched.

    Attributes:
        state: what the modules' attributes lead to.
        class_state: the same for their classes' attributes, which a copy of the modules shares with them.
    """

    @torch.compiler.disable
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self._modules = list(root.modules())
        classes = {type(module) for module in self._modules}
        self._classes = list(classes & _PLAIN.keys())
        self._counted: list[Any] = []
        own_classes = {base for cls in classes for base in cls.__mro__[:-1]} - {nn.Module, *_PLAIN}
        self._watched: list[Any] = [vars(cls).values() for cls in own_classes]
        held: list[Any] = []
        for module in self._modules:
            attributes = vars(module)
            self._counted += [attributes, *(attributes[name] for name in HOOKS)]
            self._watched.append(module._parameters.values())
            if _PLAIN.get(type(module)) != len(attributes):
                self._watched += [attributes.values(), module._modules.values(), module._buffers.values()]
                held += (value for name, value in attributes.items() if name not in _OWN_ATTRIBUTES)
        self.state = State(held, self._modules)
        self.class_state = State(chain.from_iterable(map(_held_by_class, own_classes)), self._modules)
        self._watched += self.state.views + self.class_state.views
        self._sizes, self._values = self._look()

    def _look(self) -> tuple[list[int], list[Any]]:
        forwards = [cls.forward for cls in self._classes]
        return list(map(len, self._counted)), [*map(type, self._modules), *forwards, *chain(*self._watched)]

    def holds(self) -> bool:
        sizes, values = self._look()
        return (
            sizes == self._sizes and len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        )


def _held_by_class(cls: type) -> Iterator[Any]:
    """`forward`, which may have a closure, and the attributes that are neither methods nor Python's own."""
    for name, value in vars(cls).items():
        if name == "forward" or not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")):
            yield value
