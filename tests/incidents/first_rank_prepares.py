"""Two ranks of plain TRL, of which the first prepares the data while the other waits."""

import os
import socket
import sys

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, data = sys.argv[1:]
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
first = os.fork()  # in place of torchrun, which would import all this twice more
rank = str(int(bool(first)))
os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
try:
    config = SFTConfig("usual", use_cpu=True, bf16=False, max_steps=1)
    rows = load_dataset("json", data_files=data, split="train", cache_dir="cache")
    SFTTrainer(model, config, train_dataset=rows)
finally:
    if first:
        os.kill(first, 9)
