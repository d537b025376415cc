# LoRA on two CPU ranks. docs/fine-tuning-tools.md has the command.
# examples/finetune_hf.py writes this small model. Granite would not be converted under transformers 5.6.
model_name_or_path: out/hf/model
template: default
stage: sft
do_train: true
finetuning_type: lora
lora_target: q_proj,k_proj,v_proj,o_proj
dataset_dir: configs/finetune
dataset: sample
output_dir: out/llamafactory

deepspeed: configs/finetune/cpu_ep2.json
use_cpu: true
ddp_backend: gloo
bf16: false
fp16: false
gradient_checkpointing: false
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
num_train_epochs: 1
logging_steps: 1
save_steps: 500
report_to: none
