"""The public interface as a list of promises, one a line. A later release may add lines and must keep these."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import typing
from unittest import mock

import pydantic
import torch.distributed as dist
from torch import nn

import ds_moe_npu
from ds_moe_npu.cli import main

REQUIRED = " is required"  # the one kind of line that may go, and may not be added to something that exists


def promises():
    """Call this on a rank."""
    lines = [*_keys("moe_npu", ds_moe_npu.MoEConfig), *_flags("$ ds_moe_npu", _parser()), *_attributes(), *_results()]
    for module in map(importlib.import_module, ("ds_moe_npu", "ds_moe_npu.ops", "ds_moe_npu.hf")):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return sorted(set(lines))


def broken(recorded, current):
    """The recorded promises that no longer hold, and new demands on calls that used to work."""
    lost = [f"lost: {line}" for line in recorded if line not in current and not line.endswith(REQUIRED)]
    demands = [line for line in current if line.endswith(REQUIRED) and line not in recorded]
    return lost + [f"new: {line}" for line in demands if line.partition(":")[0] in recorded]


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("ds_moe_npu")


def describe(path, thing):
    yield path
    if inspect.isclass(thing):
        bases = (base for base in thing.__mro__[:-1] if not _is_ours(base))
        yield from (f"{path}: is a {base.__name__}" for base in bases if base is not pydantic.BaseModel)
        for name in dir(thing):
            member = getattr(thing, name, None)
            if not name.startswith(("_", "model_")) and _is_ours(getattr(member, "fget", member)):
                yield from describe(f"{path}.{name}", member)
    if callable(thing) and not (inspect.isclass(thing) and issubclass(thing, pydantic.BaseModel)):
        yield from _arguments(path, thing)


def _arguments(path, function):
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate((each for each in parameters if each.name != "self"), start=1):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{path}: takes {kind.description} arguments"
            continue
        if kind != parameter.KEYWORD_ONLY:
            yield f"{path}: {name} is argument {position}"
        if kind != parameter.POSITIONAL_ONLY:
            yield f"{path}: {name} is a keyword"
        yield f"{path}: {name}" + (REQUIRED if parameter.default is parameter.empty else f" = {parameter.default!r}")


def _attributes():
    expert = nn.Linear(4, 4)
    instances = (
        ds_moe_npu.NPUMoE(4, expert, use_residual=True, shared_mlp=nn.Linear(4, 4), config={}),
        ds_moe_npu.NPUExperts(expert),
        ds_moe_npu.MoeDistributeBuffer(dist.group.WORLD),
    )
    for instance in instances:
        names = {*dir(instance)} - {*dir(nn.Module())}
        yield from (f"ds_moe_npu.{type(instance).__name__}.{name}" for name in names if not name.startswith("_"))


def _results():
    (stats,) = ds_moe_npu.routing_stats(ds_moe_npu.NPUMoE(4, nn.Linear(4, 4), config={})).values()
    yield from (f"ds_moe_npu.routing_stats: gives {field.name}" for field in dataclasses.fields(stats))
    dispatch = ds_moe_npu.MoeDistributeBuffer.npu_moe_distribute_dispatch_v2
    for position, field in enumerate(typing.get_type_hints(dispatch)["return"]._fields, start=1):
        yield f"ds_moe_npu.{dispatch.__qualname__}: gives {field} as result {position}"


def _keys(path, section):
    yield path
    for key, field in section.model_fields.items():
        yield f"{path}: {key}" + (REQUIRED if field.is_required() else f" = {field.default!r}")
        for part in _parts(field.annotation):
            if isinstance(part, str):
                yield f"{path}: {key} takes {part!r}"
            elif isinstance(part, type(pydantic.BaseModel)):
                yield from _keys(f"{path}.{key}", part)


def _parts(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _parser():
    stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with stop as parse, contextlib.suppress(SystemExit):
        main([])
    return parse.call_args.args[0]


def _flags(path, parser):
    yield path
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from _flags(f"{path} {name}", command)
            continue
        for flag in action.option_strings or [f"argument {positional.index(action) + 1}"]:
            yield f"{path}: {flag} takes " + {0: "no value", None: "a value", "?": "a value"}.get(
                action.nargs, "values"
            )
            yield from (f"{path}: {flag} takes {choice!r}" for choice in action.choices or ())
            if action.required:
                yield f"{path}: {flag}{REQUIRED}"
