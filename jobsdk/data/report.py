"""A store in words."""

import re
from itertools import accumulate

from jobsdk.data.manifest import Manifest, Split
from jobsdk.keys import OWN_SHAPE_TASKS


def describe(manifest: Manifest) -> list[str]:
    lines = []
    for name, split in manifest.splits.items():
        trained = f" ({split.trained_tokens / split.tokens:.0%} trained)" * (not split.labels)
        full = f" ({split.tokens / split.rows / manifest.max_length:.1%} full)"
        full *= manifest.task not in OWN_SHAPE_TASKS
        lines.append(
            f"{name}: {split.examples:,} examples, {split.tokens:,} tokens{trained}, "
            f"{split.rows:,} rows of {manifest.max_length:,}{full}."
        )
        if split.lengths:
            median, most, longest = (_length_at(split, share) for share in (0.5, 0.95, 1))
            lines.append(
                f"{name}: half of the examples have up to {median:,} tokens, 95% up to {most:,}, "
                f"and all up to {longest:,}. {split.dropped:,} dropped as too long, {split.cut:,} "
                "cut after an earlier answer."
                + f" max_length={split.needed_length} would keep them whole."
                * bool(split.needed_length)
            )
        if split.labels:
            common = ", ".join(f"{label} {n:,}" for label, n in split.labels.most_common(5))
            lines.append(f"{name}: {len(split.labels):,} labels, most often {common}.")
        total = sum(source.weight or 0 for source in split.sources)
        for source in split.sources if len(split.sources) > 1 else ():
            share = f", drawn for {source.weight / total:.0%} of the rows" if source.weight else ""
            lines.append(f"{name}: {source.examples:,} examples from {source.name}{share}.")
    return lines + manifest.notes


def show_sample(manifest: Manifest) -> str:
    text = "".join(f"⟦{piece}⟧" if trained else piece for piece, trained in manifest.sample)
    # Users' text must not drive the terminal.
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
    return f"The first example, with ⟦what is trained⟧:\n{text}"


def _length_at(split: Split, share: float) -> int:
    lengths = sorted(split.lengths)
    counts = accumulate(split.lengths[length] for length in lengths)
    return next(
        length
        for length, count in zip(lengths, counts, strict=True)
        if count >= share * split.examples
    )
