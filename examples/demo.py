"""Fine-tune pirate.yaml in 4 bits, then ask questions that are not in its data."""

import logging
import sys
from pathlib import Path

import jobsdk

QUESTIONS = ("What is the capital of Italy?", "What do chickens lay?")


def compare(folder: Path) -> None:
    """Plain peft and transformers are all that the result needs."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # about an optional CPU kernel
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model = AutoPeftModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def answer(question: str) -> str:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
        reply = tokens[0, prompt["input_ids"].shape[1] :]
        return " ".join(tokenizer.decode(reply, skip_special_tokens=True).split())

    for question in QUESTIONS:
        with model.disable_adapter():
            before = answer(question)
        print(f"\n{question}\n  before: {before}\n  after:  {answer(question)}")


if __name__ == "__main__":
    try:
        run = jobsdk.launch(Path(__file__).with_name("pirate.yaml"))
        run.wait()
        result = run.download()
    except jobsdk.JobsdkError as error:
        sys.exit(f"Error: {error}")
    compare(result)
    print(f"\nThe adapter is in {result}")
