# LoRA on one box of eight Ascend cards. docs/fine-tuning-tools.md has the command.
model: Qwen/Qwen3-30B-A3B
use_hf: true
torch_dtype: bfloat16
tuner_type: lora
target_modules: [q_proj, k_proj, v_proj, o_proj]
target_parameters: [experts.gate_up_proj, experts.down_proj]
lora_dropout: 0  # PEFT takes none on the experts
dataset: configs/finetune/sample.jsonl
output_dir: out/swift

deepspeed: configs/finetune/ascend_ep8.json
bf16: true
gradient_checkpointing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
num_train_epochs: 1
logging_steps: 1
save_steps: 500
report_to: none
