"""Tag words with a plain Trainer, as in Colab, with one more callback.

python examples/disk_guard.py [MODEL] [OUTPUT]
"""

import sys

import transformers

import jobsdk

LABELS = ["O", "B-PER", "B-LOC"]
PEOPLE, PLACES = ["Ana", "Bo", "Chen", "Dara"], ["Oslo", "Lima", "Accra", "Hanoi"]


def make_trainer(name, output, callbacks, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        name, id2label=dict(enumerate(LABELS))
    )

    def encode(words, tags):
        row = tokenizer(words, is_split_into_words=True)
        return {**row, "labels": [-100 if at is None else tags[at] for at in row.word_ids()]}

    rows = [encode([who, "flew", "to", to], [1, 0, 0, 2]) for who in PEOPLE for to in PLACES]
    usual = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    usual |= {"load_best_model_at_end": True, "num_train_epochs": 3, "learning_rate": 1e-4}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(output, **usual | settings),
        data_collator=transformers.DataCollatorForTokenClassification(tokenizer),
        train_dataset=rows[:12],
        eval_dataset=rows[12:],
        processing_class=tokenizer,
        callbacks=callbacks,
    )


if __name__ == "__main__":
    name, output = [*sys.argv[1:], *["FacebookAI/xlm-roberta-base", "tagger"][len(sys.argv) - 1 :]]
    make_trainer(name, output, [jobsdk.DiskGuard()]).train()
