"""The long sweeps, which count as `slow`. Most of them leave a case or two to `make test`."""

from tests.support.accelerator import backend_names

# The file, the start of the tests' names, and what the name of a case that stays quick contains.
SWEEPS = [
    ("checkpoint/test_round_trip.py", "test_export_and_reshard_keep_the_run", ["[zero0]", "[zero2]"]),
    ("checkpoint/test_processes.py", "test_", []),
    ("checkpoint/test_interrupted.py", "test_", []),
    ("checkpoint/test_misfits.py", "test_", ["files_that_do_not_belong_are_refused[0-ours]"]),
    ("cuda/test_cost.py", "test_the_step_stays_lean", ["[1-1-True", "[8-2-True"]),
    ("decode/test_layers.py", "test_every_form_of_layer", ["-2]"]),
    ("decode/test_options.py", "test_random_mixes", ["[2]"]),
    ("decode/test_windows.py", "test_thousands_of_round_trips", []),
    ("doctor/test_broken.py", "test_crash_or_hang", ["was killed"]),
    ("doctor/test_checks.py", "test_cuda_back_end_passes", ["bfloat16"]),
    ("engine/test_pipeline.py", "test_unlike_stages", []),
    ("engine/test_training.py", "test_engine_matches_stock", ["[zero 2]", "[accumulation]"]),
    ("engine/test_training.py", "test_activation_checkpointing", ["[non-reentrant]"]),
    ("engine/test_training.py", "test_tensor_parallelism_matches_stock", ["[True-2-1]"]),
    ("engine/test_training.py", "test_update_does_not_depend_on_ep_size", []),
    ("hf/test_expert_bits.py", "test_lora_trains", ["4-2-2-folder"]),
    ("hf/test_expert_bits.py", "test_an_engine_in_16_bits", []),
    ("hf/test_quantised.py", "test_under_zero3", []),
    ("hf/test_files.py", "test_no_rank_needs_room", []),
    ("hf/test_interrupted.py", "test_folder_is_the_old", []),
    ("hf/test_liger.py", "test_ligers_experts_give_way", ["[FLP]"]),
    ("hf/test_media_experts.py", "test_evaluation_and_generation", ["[0-decode0-ernie"]),
    ("hf/test_savers.py", "test_openrlhf_saves", ["[lora-2]"]),
    ("hf/test_peft_calls.py", "test_calls_in_any_order", ["[2]"]),
    ("hf/test_trainer.py", "test_trainer_", ["resumes[False]"]),
    ("hf/test_training.py", "test_every_family_trains", []),
    ("hf/test_training.py", "test_zero3_runs", []),
    ("kernels/test_mlp.py", "test_nan_stays", ["-6-33-17-"]),
    ("kernels/test_mlp.py", "test_steps_match_a_float64_loop", [f"[{backend_names()[0]}]"]),
    ("layer/test_parity.py", "test_output_loss_counts_and_gradients", ["-1-1]", "-2-2]"]),
    ("layer/test_schedules.py", "test_schedules_agree", ["-2]"]),
    ("zero3/test_checkpoints.py", "test_a_job_matches", []),
    ("zero3/test_checkpoints.py", "test_there_and_back", []),
    ("zero3/test_checkpoints.py", "test_a_converted_model_moves", ["[LoRA]"]),
    ("zero3/test_hugging_face.py", "test_", []),
    ("zero3/test_plan.py", "test_bytes_held", []),
    ("zero3/test_plan.py", "test_the_working_memory", ["-job0]", "-job5]"]),
    ("zero3/test_training.py", "test_", []),
    ("hf/test_named_weights.py", "test_every_rank", ["[2-True]"]),
    ("hf/test_replay.py", "test_an_engine", ["[2-False-False]"]),
    ("hf/test_generate.py", "test_each_rank", ["[all ranks]"]),
    ("product/test_benchmark_scripts.py", "test_scaling_script", []),
]


def is_long(item):
    # Where a device has a back end of its own, the portable one repeats the same tests.
    if hasattr(item, "callspec") and item.callspec.params.get("backend_name") in backend_names()[1:]:
        return True
    return any(
        item.nodeid.startswith(f"tests/{file}::{start}") and not any(case in item.name for case in quick)
        for file, start, quick in SWEEPS
    )
