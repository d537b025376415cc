"""Working out which parameters a stage-0 optimizer holds. Stock DeepSpeed saves them by position, without names."""

from collections.abc import Sequence
from typing import Any

from ds_moe_npu.checkpoint.model import SavedModel
from ds_moe_npu.checkpoint.names import ExpertKey
from ds_moe_npu.checkpoint.optimizer import Parameter, is_elementwise
from ds_moe_npu.checkpoint.stored import Stored


class Identifier:
    """Matches one rank's groups with the model's weights: by value where there are master copies, else by shape.

    Each group is matched from the front and from the back. If the two disagree, the answer would be a guess.
    """

    def __init__(self, model: SavedModel, ep_rank: int, ep_size: int, flat: bool) -> None:
        self._model, self._flat = model, flat
        self._global = {name: model.global_name(name, ep_rank, ep_size) for name in _local_order(model, ep_size)}

    def names(self, groups: Sequence[tuple[dict[str, Any], list[Parameter]]]) -> list[list[str]]:
        """For each group, given with its options, the local names of its parameters."""
        is_split = any(options.get("moe") for options, _ in groups)
        found: list[list[str]] = []
        taken: set[str] = set()
        for index, (options, parameters) in enumerate(groups):
            if is_split and not options.get("moe") and all(parameter.master is None for parameter in parameters):
                # These are the same on all ranks and have no master copy to export, so any label will do.
                found.append([f"<group {index}, parameter {position}>" for position in range(len(parameters))])
                continue
            candidates = [name for name in self._global if name not in taken]
            if is_split:
                candidates = [name for name in candidates if bool(ExpertKey.parse(name)) == bool(options.get("moe"))]
            names = self._match(parameters, candidates, backwards=False)
            # The rest of a group that DeepSpeed has cut comes next, so only the last piece can be matched backwards.
            is_cut = options.get("moe") and index + 1 < len(groups) and groups[index + 1][0] == options
            other = names if is_cut else self._match(parameters, candidates[::-1], backwards=True)
            by_value = any(parameter.master is not None for parameter in parameters)
            if names is None or other is None or not self._agree(names, other, by_value):
                raise ValueError(
                    f"{self._model.folder} is a ZeRO stage 0 checkpoint without parameter names, and those of group "
                    f"{index} cannot be worked out. Load it and save it again with NPUMoE, which records them."
                )
            found.append(names)
            taken.update(names)
        return found

    def _match(self, parameters: list[Parameter], candidates: list[str], backwards: bool) -> list[str] | None:
        names: list[str] = []
        remaining, position = list(candidates), 0
        rest = parameters[0].master if self._flat else None
        pending = parameters if backwards else parameters[::-1]
        pending = [] if self._flat else list(pending)
        while pending or (rest is not None and rest.numel):
            parameter = pending.pop() if pending else None
            # Values identify a weight in any order. Shapes say too little unless the order is the model's.
            again = range(position) if parameter is None or parameter.master is not None else ()
            for index in (*range(position, len(remaining)), *again):
                weight = self._model.weights[self._global[remaining[index]]]
                head, tail = (None, None) if rest is None else _split(rest, weight.numel, backwards)
                if self._fits(parameter or Parameter(head, {}), self._global[remaining[index]]):
                    break
            else:
                return None
            names.append(remaining.pop(index))
            position, rest = index, tail
        return names[::-1] if backwards else names

    def _fits(self, parameter: Parameter, name: str) -> bool:
        if parameter.master is not None:
            return self._model.rounds_to(parameter.master, name)
        shapes = [value.shape for key, value in parameter.state.items() if is_elementwise(key, value)]
        return not shapes or self._model.weights[name].shape in shapes

    def _agree(self, names: list[str], others: list[str], by_value: bool) -> bool:
        if len(names) != len(others):
            return False
        pairs = [pair for pair in zip(names, others, strict=True) if pair[0] != pair[1]]
        if by_value:
            return all(self._model.look_tied(self._global[one], self._global[other]) for one, other in pairs)
        # Without master copies, all that matters is which expert some state moves with.
        return all((ExpertKey.parse(one) or ())[:2] == (ExpertKey.parse(other) or ())[:2] for one, other in pairs)


def _split(flat: Stored, numel: int, from_back: bool) -> tuple[Stored, Stored]:
    """That many values from one end, and the others."""
    if from_back:
        return flat.cut(flat.numel - numel, flat.numel), flat.cut(0, flat.numel - numel)
    return flat.cut(0, numel), flat.cut(numel, flat.numel)


def _local_order(model: SavedModel, ep_size: int) -> list[str]:
    """The weights of one rank that may be parameters, in the order of `state_dict()`: experts follow their gate."""
    experts: dict[str, list[str]] = {layer: [] for layer in model.num_experts}
    for key in filter(None, map(ExpertKey.parse, model.weights)):
        if key.layer in experts and key.number < len(model.held(key.layer, 0, ep_size)):
            experts[key.layer].append(str(key))
    order = []
    for name in [name for name in model.weights if (ExpertKey.parse(name) or (None,))[0] not in model.num_experts]:
        order.append(name)
        if name.endswith(gate := "deepspeed_moe.gate.wg.weight"):
            order += experts.pop(name.removesuffix(gate), [])
    order += [name for names in experts.values() for name in names]
    buffers = set(model.state.get("buffer_names") or ())
    tensors = (name for name in order if name not in buffers and isinstance(model.weights[name], Stored))
    return [name for name in tensors if model.weights[name].dtype.is_floating_point and model.weights[name].numel]
