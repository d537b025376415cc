"""The manual's sizing table: what `ds_moe_npu plan` picks for three models, on cards that offer 61 GiB."""

from pathlib import Path

from ds_moe_npu.cli.model_sizes import Sizes, read_sizes
from ds_moe_npu.cli.plan import CARD_GIB, GIB, Job, best

MODELS = {"Qwen3-30B": "qwen3-30b-a3b", "Qwen3-235B": "qwen3-235b-a22b", "DeepSeek-V3": "deepseek-v3"}
WAYS = {
    "in full": Job(0),
    "`--bf16-optimizer`": Job(0, bf16_optimizer=True),
    "`--offload`": Job(0, offload=True),
    "`--lora 16`": Job(0, lora=16),
    "`--lora 16 --expert-bits 4`": Job(0, lora=16, expert_bits=4),
}
CARDS = (8, 16, 32, 64, 128, 256)


def cell(model: Sizes, job: Job) -> str:
    chosen = best(model, job, CARD_GIB * GIB)
    return "no" if chosen is None else f"Z{chosen.stage}, ep {chosen.ep_size}: {chosen.total / GIB:.0f}"


def main() -> None:
    # Before the first line, since DeepSpeed may print as it is imported.
    folder = Path(__file__).parents[1] / "configs" / "models"
    models = {name: read_sizes(folder / f"{file}.json") for name, file in MODELS.items()}
    print("| Model | Tuning |", *(f"{cards} cards |" for cards in CARDS))
    print("|---" * (2 + len(CARDS)) + "|")
    for name, model in models.items():
        for way, job in WAYS.items():
            print(f"| {name} | {way} |", *(f"{cell(model, job._replace(ranks=cards))} |" for cards in CARDS))


if __name__ == "__main__":
    main()
