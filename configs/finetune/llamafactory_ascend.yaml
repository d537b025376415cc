# LoRA on one box of eight Ascend cards. docs/fine-tuning-tools.md has the command.
model_name_or_path: Qwen/Qwen3-30B-A3B
template: qwen3_nothink
stage: sft
do_train: true
finetuning_type: lora
lora_target: q_proj,k_proj,v_proj,o_proj
dataset_dir: configs/finetune
dataset: sample
output_dir: out/llamafactory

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
