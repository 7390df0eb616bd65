# Teaches a small model to answer like a pirate:  jobsdk submit examples/pirate.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: pirate.jsonl
batch_size: 4
epochs: 3
learning_rate: 1e-3
