"""jobsdk's assistant masks against TRL's, on every chat template that TRL ships.

    python benchmarks/masks.py           count, and show the differences
    python benchmarks/masks.py --write   renew jobsdk/data/bounds.json after an upgrade of TRL

Where TRL's tagged copy writes another text than the model's own template, nothing is compared.
"""

import copy
import json
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import trl
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from jobsdk import InputError
from jobsdk.data import bounds
from jobsdk.data.chat import ChatFormat
from jobsdk.data.examples import Conversation
from jobsdk.data.files import BadRow
from jobsdk.data.skeletons import Skeletons

_MARKERS = (
    r"<\|[\w:]+\|>|<\|\w+>|<\w+\|>|<｜[^｜]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{5,}\]|\[e~\[|\]~!?b[\[\]]"  # noqa: RUF001
    r"|</assistant>"
)
_CALL = {"id": "abc123456", "type": "function", "function": {"name": "look", "arguments": {"a": 1}}}


def _talk(*contents):
    return [
        {"role": r, "content": c} for r, c in zip(["user", "assistant"] * 3, contents, strict=False)
    ]


CASES = {
    "one turn": _talk("Why?", "Because."),
    "three turns": _talk("Why?", "Because.", "And?\n", "So.", "Well?", "Yes."),
    "system": [{"role": "system", "content": "Be brief."}, *_talk("Why?", "Because.")],
    "reasoning": _talk("Why?", "<think>\nHm.\n</think>\n\nBecause."),
    "tools": [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "sunny", "tool_call_id": "abc123456"},
        {"role": "assistant", "content": "Fine."},
    ],
}


def templates():
    """Each one's name, a tokenizer that has its markers, and TRL's tagged copy."""
    plain = TokenizersBackend(
        tokenizer_object=Tokenizer(models.BPE()), eos_token="</s>", bos_token="<s>"
    )
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja")):
        words = copy.deepcopy(plain)
        words.chat_template = text = path.read_text()
        words.add_tokens(sorted(set(re.findall(_MARKERS, text))), special_tokens=True)
        with suppress(ValueError):
            if "training" not in path.name:
                tagged = trl.get_training_chat_template(words, require_prefix_preservation=False)
                yield path.stem, words, tagged or text


def compare(words, tagged, messages):
    """The text with TRL's answers marked and with ours, or None."""
    try:
        (text,), (spans,) = render_jinja_template(
            [messages],
            chat_template=tagged,
            return_assistant_tokens_mask=True,
            **words.special_tokens_map,
        )
        own = words.apply_chat_template(messages, tokenize=False)
    except Exception:
        return None
    wanted = [m["content"].split()[-1] if m["content"] else "look" for m in messages]
    if own != text or not all(word in text for word in wanted):
        return None
    trained = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        skeletons = Skeletons(ChatFormat(words, adds_bos=False))
        ours = _marked(*skeletons.render(Conversation(messages, trained), trusted=True)[:2])
    except (BadRow, InputError) as error:
        ours = str(error)
    return _marked(text, spans), ours


def _marked(text, spans):
    for start, end in reversed(spans):
        text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
    return text.replace("⟦⟧", "").replace("⟧⟦", "")


def write():
    """Only the templates that would differ without an entry get one."""
    table = bounds._table()
    table.clear()
    for _, words, tagged in templates():
        pairs = filter(None, (compare(words, tagged, messages) for messages in CASES.values()))
        if any(theirs != ours for theirs, ours in pairs) and tagged != words.chat_template:
            table[bounds.key_of(words.chat_template)] = bounds.learn(
                tagged, words.special_tokens_map
            )
    lines = (f'"{key}": {json.dumps(entry, ensure_ascii=False)}' for key, entry in table.items())
    Path(bounds.__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if "--write" in sys.argv:
        write()
    compared, equal = Counter(), Counter()
    for name, words, tagged in templates():
        for case, messages in CASES.items():
            if pair := compare(words, tagged, messages):
                compared[case] += 1
                equal[case] += pair[0] == pair[1]
                if pair[0] != pair[1]:
                    theirs, ours = (text[max(0, text.find("Why?")) :] for text in pair)
                    print(f"{name}, {case}\n  TRL    {theirs!r}\n  jobsdk {ours!r}")
    print({case: f"{equal[case]} of {count}" for case, count in compared.items()})
