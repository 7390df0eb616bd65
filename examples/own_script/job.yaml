# jobsdk submit examples/own_script/job.yaml output=out
# Add backend=docker, or instance_type=ml.g5.2xlarge for SageMaker.
script: train.py
source_dir: code
channels:
  training: ../pirate.jsonl
hyperparameters:
  model_id: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset_path: /opt/ml/input/data/training
  epochs: 1
  lr: 2e-4
  r: 4
