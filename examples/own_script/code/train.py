"""A script as people wrote them for the HuggingFace estimator. Nothing in it is jobsdk's."""

import argparse
import os

from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--model_id", required=True)
parser.add_argument("--dataset_path", default=os.environ.get("SM_CHANNEL_TRAINING"))
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--r", type=int, default=4)
args = parser.parse_args()

on_gpu = int(os.environ["SM_NUM_GPUS"]) > 0
trainer = SFTTrainer(
    args.model_id,
    SFTConfig(
        "/opt/ml/checkpoints",
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        save_total_limit=1,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        disable_tqdm=True,
    ),
    train_dataset=load_dataset("json", data_dir=args.dataset_path, split="train"),
    peft_config=LoraConfig(r=args.r, target_modules="all-linear"),
)
trainer.train()
trainer.save_model("/opt/ml/model")
