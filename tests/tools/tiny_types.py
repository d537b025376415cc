"""Finding transformers' MoE model types, and building each of them tiny from its default config."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

LAYERS, EXPERTS, VOCABULARY = 2, 4, 64
# The fullest first. Composite types are also listed as causal LMs, with a class that has no towers.
_TASKS = ("MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "TOKEN_CLASSIFICATION")
# The most that a setting may be, by the first pattern that its name matches. Heads keep their widths, which the rotary
# embeddings' settings depend on.
_CAPS = {
    r"(num_hidden|num|n|encoder)_layers|depth": LAYERS,
    r"first_k_dense_replace|num_dense_(layers|blocks)|n_group|topk_group|num_expert_group|(mamba_)?n_groups": 1,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|.*heads|o_groups": 2,
    r"(num|num_local|n_routed|moe_num)_experts|zero_expert_num": EXPERTS,
    r".*vocab_size(_per_layer_input|_base)?|codebook_size|position_embedding_size": VOCABULARY,
    r".*(intermediate|ffn_hidden|moe_hidden)_size|.*(mlp|ffn|expert)_dim": 24,
    r".*hidden_(size|dim).*|d_model|.*(embed|output|decoder|_in|_out|proj)_dims?|.*_(rank|lowrank)": 32,
    r"(pad|blank)_token_id": 0,
    r"(mamba|ssm)_(d_)?state(_size)?|(mamba_)?chunk_size|linear_.*head_dim": 8,
    r"max_im(age|g)_size": 256,
}
# For settings that have no default.
_UNSET = {
    **dict.fromkeys(("num_experts", "n_routed_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 2),
    **{"n_shared_experts": 1, "moe_intermediate_size": 24},
}
# By the model type of a config or of a part of one, or by its class if it has no type.
_CHANGES = {
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [8, 32]},
    "dots3_note": {"image_token_id": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32},
    "dots3_note_text": {"use_sliding_window": False},
    "ernie4_5_vl_moe_text": {"head_dim": 128, "moe_intermediate_size": [24, 12]},
    "flex_olmo": {"num_experts": EXPERTS},
    "gemma4": {"vision_config": "gemma4_vision", "audio_config": "gemma4_audio"},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"head_dim": 128},
    "granitemoehybrid": {"mamba_d_head": 32},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": EXPERTS, "moe_topk": 2},
    "inkling_vision": {"patch_size": 2, "num_hidden_layers": 3},  # Fewer layers would need SciPy.
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": dict.fromkeys(("hidden_sizes", "patch_sizes", "depths"), (2,) * LAYERS),
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256},
        **{"indexer_budget": 8, "indexer_compress_ratio": 4},
    },
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 24},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "radio": {"video_temporal_patch_size": 2},
    "step3p5": {"sliding_window": 4},
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [8, 32]},
}


def fullest_class(model_type):
    for task in _TASKS:
        if name := getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).get(model_type):
            return name


def model_types():
    """Those with a task class, whose folder has experts or whose config names such a type as a part."""
    root = Path(transformers.__file__).parent / "models"

    def source(model_type, kind):
        files = (root / model_type_to_module_name(model_type)).glob(f"{kind}_*.py")
        return "".join(file.read_text(encoding="utf-8") for file in files)

    own = {name for name in CONFIG_MAPPING_NAMES if "@use_experts_implementation" in source(name, "modeling")}
    composite = {
        name for name in CONFIG_MAPPING_NAMES if own & set(re.findall(r'"(\w+)"', source(name, "configuration")))
    }
    return sorted(filter(fullest_class, own | composite))


def _shrunk(config):
    """A small config of the same class."""
    arguments = {}
    for field in dataclasses.fields(config):
        name, value = field.name, vars(config).get(config.attribute_map.get(field.name, field.name))
        if isinstance(value, PreTrainedConfig):
            arguments[name] = _shrunk(value)
        elif value is None and name in _UNSET:
            arguments[name] = _UNSET[name]
        elif name == "mlp_layer_types" and "moe" not in (value or ()):
            arguments[name] = ["sparse"] * LAYERS
        elif name == "mlp_only_layers":
            arguments[name] = []
        elif field.default is None:  # The config derives it from the others.
            continue
        elif type(value) is int:
            caps = (cap for pattern, cap in _CAPS.items() if re.fullmatch(pattern, name))
            arguments[name] = min(value, next(caps, value))
    for name, value in _CHANGES.get(config.model_type or type(config).__name__, {}).items():
        arguments[name] = _shrunk(CONFIG_MAPPING[value]()) if name.endswith("_config") else value
    return type(config)(**arguments)


def build(model_type):
    """The same weights on every call, none of them constant. The experts run transformers' plain loop."""
    config = _shrunk(CONFIG_MAPPING[model_type]())
    model_class = getattr(transformers, fullest_class(model_type))
    with torch.device("meta"):  # so that a new type cannot fill the memory
        size = model_class._from_config(config).num_parameters()
    assert size < 10**7, f"{model_type} has {size} weights. Add the settings that make it large to _CAPS."
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Weights that a model forgets to initialise are then NaN.
    try:
        model = model_class._from_config(config, experts_implementation="eager", attn_implementation="eager")
    finally:
        torch.use_deterministic_algorithms(False)
    for parameter in model.parameters():
        parameter.data.nan_to_num_().add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def trained_part(model):
    """Qwen3-Omni as a whole only generates."""
    return model.thinker if type(model).forward is torch.nn.Module.forward else model


def batch(model, seed, with_image=True):
    """Text, with what it takes to reach the experts that only images use."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(8, VOCABULARY, (2, 7), generator=generator)
    inputs = {"input_ids": ids, "labels": ids % getattr(model, "num_labels", VOCABULARY)}
    if model.config.model_type == "ernie4_5_vl_moe":
        inputs["moe_mm_token_type_ids"] = ids % 2 * with_image
    if model.config.model_type == "dots3_note" and with_image:
        ids[0, 0] = model.config.image_token_id
        inputs["pixel_values"] = torch.randn(4, 3 * model.config.vision_config.patch_size**2, generator=generator)
        inputs["image_grid_thw"] = torch.tensor([[1, 2, 2]])
    return {"use_cache": False} | {name: value.to(model.device) for name, value in inputs.items()}
