# DPO, towards a pirate's answer and away from a refusal:  jobsdk submit examples/preferences.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: preferences.jsonl
batch_size: 4
epochs: 2
learning_rate: 1e-4
