"""Exactly which files a job's data is: where the user keeps them, or in the job's channels."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal

from jobsdk import locations
from jobsdk.data.sources import Source, find_source
from jobsdk.errors import InputError
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.locations import COMPRESSED, PROSE, STRUCTURED, on_hub, suffix_of

SplitName = Literal["train", "eval"]
Inputs = dict[SplitName, list[Source]]
SETTINGS: dict[SplitName, str] = {"train": "data", "eval": "eval_data"}
MANIFEST = "manifest.json"

# What `datasets` and the Hub keep beside the rows.
_BOOKKEEPING = ("dataset_info.json", "dataset_infos.json", "state.json", "readme.md", "license.txt")


def find_inputs(job: Job, layout: Layout | None = None, token: str | bool | None = None) -> Inputs:
    inputs: Inputs = {}
    for split, setting in SETTINGS.items():
        for number, (given, weight) in enumerate(job.sources(setting).items(), 1):
            channel = split if number == 1 else f"{split}-{number}"
            arrived = layout and layout.channel(channel).exists() and layout.arrived(channel, given)
            source = _find(job, setting, arrived or given, token)
            given = given if arrived else source.location
            source = replace(source, given=given, channel=channel, weight=weight)
            inputs.setdefault(split, []).append(source)
    if not job.script:
        _check_together(inputs)
    return inputs


def pinned(job: Job, inputs: Inputs) -> Job:
    """With a slash after each folder, and a commit for each data set on the Hub."""
    settings: dict[str, Any] = {}
    for split, sources in inputs.items():
        weights = {source.location: source.weight for source in sources}
        listed = tuple(weights) if len(weights) > 1 else sources[0].location
        settings[SETTINGS[split]] = weights if sources[0].weight else listed
    return job.replace(**settings)


def everything(inputs: Inputs) -> list[Source]:
    return [source for sources in inputs.values() for source in sources]


def store_among(inputs: Inputs) -> Source | None:
    """The prepared store, if that is what `data` names."""
    return next((source for source in inputs.get("train", ()) if source.is_store), None)


def _find(job: Job, setting: str, location: str, token: str | bool | None) -> Source:
    if on_hub(location):
        from jobsdk.data.hub import find_on_hub

        return _data_among(job, find_on_hub(setting, location, token))
    source = find_source(setting, location, job.region)
    if job.script or source.is_file:
        return source
    if (
        source.is_folder
        and MANIFEST in source.files
        and any(n.endswith(".bin") for n in source.files)
    ):
        return replace(source, is_store=True)
    return _data_among(job, source)


def _data_among(job: Job, source: Source) -> Source:
    """Without hidden and empty files, and without the prose that lies beside structured data."""
    what = f"{source.setting}={source.location}"
    if "dataset_dict.json" in source.files:
        parts = sorted({name.split("/")[0] for name in source.files if "/" in name})
        raise InputError(f"{what} has the splits {', '.join(parts)}. Name the folder of one.")

    def is_seen(name: str) -> bool:
        base = os.path.basename(name).lower()
        hidden = any(part.startswith(".") for part in name.split("/"))
        hidden |= not is_pattern and any(part.startswith("_") for part in name.split("/"))
        is_cache = base.startswith("cache-") and base.endswith(".arrow")
        return source.files[name] > 0 and not (hidden or is_cache or base in _BOOKKEEPING)

    is_pattern = not (source.is_folder or on_hub(source.folder))
    seen = source.only(is_seen)
    data = seen.only(lambda n: suffix_of(n) in STRUCTURED or n.lower().endswith(COMPRESSED))
    if not data.files:
        data = seen if is_pattern else seen.only(lambda name: suffix_of(name) in PROSE)
    if not data.files:
        raise InputError(f"{what} has no file that ends in {', '.join(STRUCTURED + PROSE)}.")
    by_stem = defaultdict(list)
    for name in data.files:
        by_stem[name[: name.lower().rfind(suffix_of(name))]].append(name)
    for same in by_stem.values():
        if len(same) > 1 and suffix_of(same[0]) in STRUCTURED:
            pattern = f"{source.folder}**/*{os.path.splitext(same[0])[1]}"
            raise InputError(
                f"{what} has {same[0]} and {same[1]}, which may be the same rows twice. Choose "
                f"with a glob, as in {source.setting}='{pattern}'"
            )
    return data


def _check_together(inputs: Inputs) -> None:
    sources = everything(inputs)
    for source in sources:
        if source.is_store and (source.setting != "data" or len(inputs["train"]) > 1):
            raise InputError(
                f"{source.given} is a prepared store, which can only be all of data. To mix "
                "sources or to evaluate, give them to `prepare`."
            )
    if len(sources) < 2 or store_among(inputs):
        return
    owners: dict[str, Source] = {}
    for source in sources:
        for name in source.files:
            file = known_as(source, name)
            other = owners.setdefault(file, source)
            # To evaluate on the very training data is an old test of a set-up, and is deliberate.
            if other is not source and other.given != source.given:
                raise InputError(
                    f"{file} is in both {other.setting}={other.given} and {source.setting}="
                    f"{source.given}. Leave it out of one."
                )


def known_as(source: Source, name: str) -> str:
    """What the user calls one of a source's files, wherever it has been copied to."""
    return (
        source.folder if on_hub(source.folder) else locations.split_pattern(source.given)[0]
    ) + name
