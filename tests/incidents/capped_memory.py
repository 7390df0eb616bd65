"""Under a limit on its memory: load a store's shards whole, and then train from `open_store`."""

import json
import resource
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import jobsdk

model, folder, more = sys.argv[1:]
net = AutoModelForCausalLM.from_pretrained(model)
limit = psutil.Process().memory_info().data + int(more)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

loaded = []
with suppress(MemoryError):
    loaded.extend(np.fromfile(path, "u1") for path in Path(folder).glob("*.bin"))
fitted = len(loaded)
loaded.clear()

store = jobsdk.open_store(folder)
settings = {"max_steps": 20, "learning_rate": 1e-2, "logging_steps": 1, "use_cpu": True}
arguments = TrainingArguments("out", train_sampling_strategy="sequential", **settings)
trainer = Trainer(net, arguments, data_collator=store.collator, train_dataset=store)
trainer.train()
losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
print(json.dumps({"shards_that_fitted": fitted, "rows": len(store), "losses": losses}))
