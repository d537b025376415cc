# LoRA on two CPU ranks. docs/fine-tuning-tools.md has the command.
model: ibm-granite/granite-3.1-1b-a400m-instruct
use_hf: true
torch_dtype: float32
tuner_type: lora
target_modules: [q_proj, k_proj, v_proj, o_proj]
target_parameters: [experts.gate_up_proj, experts.down_proj]
lora_dropout: 0  # PEFT takes none on the experts
dataset: configs/finetune/sample.jsonl
output_dir: out/swift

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
