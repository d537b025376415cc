"""Each tensor-parallel rank is exported into a folder of its own."""

import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from safetensors.torch import load_file

from ds_moe_npu import NPUMoE
from ds_moe_npu.checkpoint.format import ExpertKey
from tests.checkpoint.jobs import DTYPES, assert_are_masters_of, succeed, weights
from tests.checkpoint.test_commands import RESHARD, edit, refusal
from tests.support.layers import rank
from tests.support.training import Block, Model, TensorParallel, ds_config, start


def save(folder, stage, ep_size, sliced=False, cls=NPUMoE, pipeline=False):
    """Two slices. Each weight has values of its own, on each slice and in each expert."""
    arguments = {"ep_size": ep_size, "enable_expert_tensor_parallelism": sliced}
    if pipeline:
        topology, layers = PipeModelDataParallelTopology(2, 2, 1), [Block(cls, **arguments) for _ in range(2)]
        model, mpu = PipelineModule(layers, topology=topology, partition_method="uniform"), None
    else:
        model, mpu = Model(cls, **arguments), TensorParallel(2)
    for number, (name, weight) in enumerate(model.named_parameters()):
        owner = rank() % (2 * ep_size if sliced else ep_size) if ExpertKey.parse(name) else rank() % 2
        weight.data.normal_(generator=torch.Generator(weight.device).manual_seed(100 * number + owner))
    engine = start(model, ds_config(stage, **DTYPES["bf16"]), mpu=mpu)
    engine.save_checkpoint(str(folder), "tag")
    return weights(engine)


@pytest.mark.parametrize(
    "job",
    [
        {"stage": 2, "ep_size": 2},
        {"stage": 1, "ep_size": 4},
        {"stage": 0, "ep_size": 4},
        {"stage": 2, "ep_size": 2, "sliced": True, "cls": MoE},
        {"stage": 1, "ep_size": 2, "pipeline": True},
    ],
    ids=["replicated", "spread", "zero0", "sliced-stock", "pipeline"],
)
def test_each_folder_has_its_slices_and_all_experts(ranks, tmp_path, job):
    held = ranks(4, save, tmp_path / "saved", **job)
    assert "tensor parallelism" in refusal(RESHARD, tmp_path / "saved")
    for attempt in ("recorded", "inferred"):
        succeed("export", tmp_path / "saved", tmp_path / attempt)
        assert sorted(path.name for path in (tmp_path / attempt).iterdir()) == ["tp_rank_00", "tp_rank_01"]
        for index in range(2):
            peers = [] if job.get("sliced") else held[1 - index :: 2]
            experts = [{name: value for name, value in each.items() if ExpertKey.parse(name)} for each in peers]
            exported = load_file(tmp_path / attempt / f"tp_rank_0{index}/model.safetensors")
            assert_are_masters_of(exported, held[index::2] + experts)
        for path in tmp_path.glob("saved/tag/mp_rank_*"):  # as older releases of DeepSpeed write them
            edit(path, lambda state: state.pop("checkpoint_parallel_dimensions", None))

    (tmp_path / "saved/tag/layer_0_expert_3_mp_rank_01_model_states.pt").unlink()
    assert "layer_0_expert_3_mp_rank_01_model_states.pt is missing" in refusal(("export",), tmp_path / "saved")
