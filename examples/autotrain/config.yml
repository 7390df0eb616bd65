# AutoTrain's own format. From the repository's root:
#   jobsdk convert examples/autotrain/config.yml > job.yaml
#   jobsdk submit job.yaml
task: llm-sft
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
project_name: pirate
log: none
backend: local

data:
  path: examples/
  train_split: pirate
  valid_split: null
  chat_template: tokenizer
  column_mapping:
    text_column: messages

params:
  block_size: 256
  epochs: 3
  batch_size: 1
  gradient_accumulation: 4
  lr: 5e-4
  peft: true
  quantization: int4
  target_modules: all-linear
  merge_adapter: true
  use_flash_attention_2: true

hub:
  username: ${HF_USERNAME}
  token: ${HF_TOKEN}
  push_to_hub: false
