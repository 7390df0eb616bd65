"""Real, unrepeated text as chats or plain rows: installed libraries' source, and the system's docs.

On Debian, `apt-get install linux-doc python3-doc perl-doc` adds prose.
"""

import gzip
import json
import random
import sysconfig
from pathlib import Path

_PLACES = (sysconfig.get_path("purelib"), "/usr/share/doc", "/usr/share/perl")
_SUFFIXES = (".py", ".pyi", ".md", ".rst", ".txt", ".pod", ".h")


def passages(seed=0):
    """Some hundred to some thousand characters each, with no paragraph twice."""
    pick, seen = random.Random(seed), set()
    paths = sorted(
        path
        for place in _PLACES
        for path in Path(place).rglob("*")
        if path.name.removesuffix(".gz").endswith(_SUFFIXES) and path.is_file()
    )
    pick.shuffle(paths)
    for path in paths:
        content = path.read_bytes()
        text = (gzip.decompress(content) if path.suffix == ".gz" else content).decode(
            errors="ignore"
        )
        passage, wanted = "", pick.lognormvariate(5.5, 0.8)
        for paragraph in text.split("\n\n"):
            for start in range(0, len(paragraph), 1000):
                if (key := hash(piece := paragraph[start : start + 1000])) not in seen:
                    seen.add(key)
                    passage += piece + "\n\n"
                if len(passage.strip()) >= min(wanted, 1000):
                    yield passage.strip()
                    passage, wanted = "", pick.lognormvariate(5.5, 0.8)


def rows(kind, seed=0):
    """`chat`: one or two questions and answers. `text`: up to some 100,000 characters."""
    pick, texts = random.Random(seed), passages(seed)
    while True:
        count = pick.choice((2, 2, 4)) if kind == "chat" else int(pick.lognormvariate(1.5, 1.2)) + 1
        taken = [text for _, text in zip(range(count), texts, strict=False)]
        if len(taken) < count:
            return
        turns = zip(("user", "assistant") * 2, taken, strict=False)
        messages = [{"role": role, "content": content} for role, content in turns]
        yield {"messages": messages} if kind == "chat" else {"text": "\n\n".join(taken)}


def write(path, kind, megabytes, seed=0):
    with path.open("w", encoding="utf-8") as file:
        for row in rows(kind, seed):
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            if file.tell() >= megabytes * 1e6:
                return path
    raise SystemExit(f"This machine has only {path.stat().st_size / 1e6:.0f} MB of text.")


def repeat(source, path, megabytes):
    """For memory and scale, where a text that repeats does no harm."""
    content = source.read_bytes()
    with path.open("wb") as file:
        for _ in range(round(megabytes * 1e6 / len(content))):
            file.write(content)
    return path
