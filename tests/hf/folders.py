"""Folders in each layout that transformers opens, and comparing what we load with what it loads."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ds_moe_npu import hf
from tests.hf.models import build, close

ERNIE = {"moe_num_experts": 8, "moe_intermediate_size": 12, "moe_k": 2, "moe_layer_start_index": 0}
_BIN, _SAFE = ("pytorch_model.bin", torch.save), ("model.safetensors", save_file)


def write_layouts(root, family):
    """For each layout, its folder and the options that load it. Where it can, it has a decoy with other values."""
    model = build(family)
    model.save_pretrained(root / "source")
    state = {key: value.clone() for key, value in load_file(root / "source" / "model.safetensors").items()}

    def write(folder, name, save, *, sharded=False, named=False, decoy=True):
        model.config.save_pretrained(folder := root / folder)
        if decoy:
            save_file({key: value + 1 for key, value in state.items()}, folder / "model.safetensors")
        if sharded:
            files = {key: f"{number % 3}-{name}" for number, key in enumerate(state)}
            for file in set(files.values()):
                save({key: state[key] for key in state if files[key] == file}, folder / file)
            (folder / (name := f"{name}.index.json")).write_text(json.dumps({"metadata": {}, "weight_map": files}))
        else:
            save(state, folder / name)
        if named:
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
        return folder

    return [
        (write("named", "other.safetensors", save_file, named=True), {}),
        (write("named index", "other.safetensors", save_file, named=True, sharded=True), {}),
        (write("bin", *_BIN, decoy=False), {}),
        (write("sharded bin", *_BIN, sharded=True, decoy=False), {}),
        (write("bin by choice", *_BIN), {"use_safetensors": False}),
        (write("variant", "model.v.safetensors", save_file), {"variant": "v"}),
        (write("outer/inner", *_SAFE, sharded=True, decoy=False).parent, {"subfolder": "inner"}),
    ]


def whole_state(model):
    """Also of an unconverted model, and under ZeRO-3."""
    return {name: value.cpu() for name, value in (*hf.named_weights(model), *model.named_buffers())}


def assert_loads_as_transformers_does(load, folder, **options):
    found = whole_state(load(folder, **options))
    close(found, whole_state(AutoModelForCausalLM.from_pretrained(folder, **options)), atol=0, rtol=0)
