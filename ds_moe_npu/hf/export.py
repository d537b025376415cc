"""A converted model's checkpoint as a Hugging Face folder. The model is built without weights, for its names."""

import copy
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from tqdm import tqdm
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from ds_moe_npu.checkpoint.export import Weight, whole_weights
from ds_moe_npu.checkpoint.model import find_tag
from ds_moe_npu.experts.module import is_from_transformers
from ds_moe_npu.hf.compute import weight_names
from ds_moe_npu.hf.folder import write_in_chunks, write_index
from ds_moe_npu.hf.layout import batch_size, layouts_for
from ds_moe_npu.utils.atomic_write import check_output, staged
from ds_moe_npu.utils.model_configs import forget_quantisation, named_class, own_config

Shapes = dict[str, tuple[int, ...]]
# The files of a model's tokenizer, processors and generation settings.
_COMPANIONS = (
    *("*tokenizer*", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "*tokens*.json"),
    *("chat_template.*", "additional_chat_templates/*", "*processor_config.json", "generation_config.json"),
)


def export_folder(source: Path, output: Path, original: str, tag: str | None = None) -> str:
    """Write the checkpoint as a folder that transformers opens. Returns a line that says what was written.

    Args:
        original: a folder, a config file, or a model's name on the Hugging Face Hub. Its weights are not read.
    """
    check_output(output, source)
    folder, tag = find_tag(source, tag)
    weights, *other_tp_ranks = whole_weights(folder, tag, masters=False)
    if other_tp_ranks:
        raise ValueError(f"{folder} was saved with tensor parallelism, whose slices --hf cannot join. Leave --hf out.")
    shapes = {name: weight.values.shape for name, weight in weights.items()}
    model, companions = _meta_model(original, shapes), _companions(original)
    experts = ((at, module) for at, module in model.named_modules() if is_from_transformers(module))
    stacks = {name: weights.pop(name) for at, each in experts for name in map(f"{at}.".__add__, weight_names(each))}
    model.to(next(iter((stacks or weights).values())).dtype)  # which the config records
    layout_of = layouts_for(model)

    with staged(output) as root:
        model.save_pretrained(str(root), state_dict=_dense_state(model, weights), max_shard_size="5GB")
        for number, (name, stack) in enumerate(tqdm(stacks.items(), desc="export", unit="stack")):
            layout = layout_of(name, torch.empty(shapes[name], dtype=stack.dtype, device="meta"))
            chunks = (chunk for batch in _batches(stack) for chunk in layout.chunks(*batch))
            write_in_chunks(root / f"routed-{number:05}.safetensors", layout.tensors, chunks)
        write_index(root)
        for name, path in companions.items():
            (root / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, root / name)
    copied = f"Copied {', '.join(companions)}." if companions else f"{original} has no tokenizer files."
    return f"Wrote {tag} to {output}, as a {type(model).__name__}. {copied}"


def _meta_model(original: str, shapes: Shapes) -> Any:
    """The model on the meta device: of the class that the config names, or the causal model that is part of that."""
    config = own_config(original)
    forget_quantisation(config)  # What has been trained is not quantised.
    own = named_class(config.architectures)
    builders = [own] if own else []
    if own is None or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        builders.append(AutoModelForCausalLM.from_config)
    mismatches = []
    for build in builders:
        with torch.device("meta"):
            model = build(copy.deepcopy(config))
        if not (differences := _differences(model, shapes)):
            return model
        mismatches.append((len(differences), type(model).__name__, differences[0]))
    count, kind, first = min(mismatches)
    raise ValueError(
        f"The checkpoint is not of the {kind} that {original} describes. {count} weights differ: {first}. Give --hf "
        "the config that was trained. For adapters, load the checkpoint and call hf.save_pretrained."
    )


def _differences(model: Any, shapes: Shapes) -> list[str]:
    wanted = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    return [
        f"{name} is {shapes.get(name, 'absent')} in the checkpoint and {wanted.get(name, 'absent')} in the model"
        for name in shapes | wanted
        if shapes.get(name) != wanted.get(name)
    ]


def _dense_state(model: Any, dense: dict[str, Weight]) -> dict[str, Tensor]:
    """Load the dense weights. Those that the model ties become one tensor, so that transformers writes them once."""
    weights, state = model.state_dict(keep_vars=True), {}
    firsts: dict[Tensor, str] = {}
    for name, weight in dense.items():
        state[name], first = _load(weight), firsts.setdefault(weights[name], name)
        if first != name and not torch.equal(state[name], state[first]):
            raise ValueError(
                f"The config ties {name} to {first}, but they differ. Give --hf the config that was trained."
            )
        state[name] = state[first]
    return state


def _load(weight: Weight) -> Tensor:
    return weight.values.load().to(weight.dtype)


def _batches(stack: Weight) -> Iterator[tuple[int, Tensor]]:
    """Reads a stack a few experts at a time. Each batch comes with the number of its first."""
    count, *shape = stack.values.shape
    size, each = batch_size(count, stack.values.nbytes // count), stack.values.numel // count
    for first in range(0, count, size):
        values = stack.values.cut(first * each, (first + size) * each)
        yield first, values.shaped((size, *shape)).load().to(stack.dtype)


def _companions(original: str) -> dict[str, Path]:
    folder = Path(original)
    if not folder.exists():
        folder = Path(snapshot_download(original, allow_patterns=list(_COMPANIONS)))
    paths = sorted({path for pattern in _COMPANIONS for path in folder.glob(pattern) if path.is_file()})
    return {str(path.relative_to(folder)): path for path in paths}
