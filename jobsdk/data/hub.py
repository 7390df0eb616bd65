"""The files of a data set on the Hub, which are then read by byte range like any others."""

import re
from typing import Any

import huggingface_hub as hub

from jobsdk import locations
from jobsdk.data.hub_files import explained
from jobsdk.data.sources import Source, matching
from jobsdk.errors import InputError

_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def find_on_hub(setting: str, location: str, token: str | bool | None) -> Source:
    named = locations.HUB_DATASET.fullmatch(location.removeprefix(locations.HUB))
    if not named:
        raise InputError(f"{setting}={location} must be owner/name[@revision][:config][:split].")
    name = named["name"]
    with explained(f"{setting}={name}"):
        info = hub.dataset_info(name, revision=named["revision"], token=token)
        tree = hub.list_repo_tree(
            name, recursive=True, repo_type="dataset", revision=info.sha, token=token
        )
        sizes = {item.path: item.size for item in tree if isinstance(item, hub.RepoFile)}
    pinned = f"{locations.HUB}{name}@{info.sha}"
    if named["path"]:
        wanted = matching([named["path"]], sizes)
    else:
        configs = (info.card_data and info.card_data.get("configs")) or [{}]
        words = named["parts"].split(":")[1:]
        wanted = _choose(f"{setting}={name}", sizes, configs, words, setting == "data")
    with explained(f"{setting}={name}"):  # a gated set lists its files to anyone
        for file in wanted[:1]:
            url = hub.hf_hub_url(name, file, repo_type="dataset", revision=info.sha)
            hub.get_hf_file_metadata(url, token=token)
    whole = pinned + named["parts"] + (f"/{named['path']}" if named["path"] else "")
    return Source(
        setting, pinned + "/", {f: sizes[f] for f in sorted(wanted)}, whole, version=pinned
    )


def _choose(
    what: str, sizes: dict[str, int], configs: list[Any], words: list[str], for_training: bool
) -> list[str]:
    """The files of a config's split: by the card or else, as `datasets` does, by name."""
    by_name = {config.get("config_name", "default"): config for config in configs}
    defaults = [n for n, c in by_name.items() if c.get("default") or n == "default"]
    is_named = bool(words) and words[0] in by_name
    if not (is_named or defaults or len(by_name) == 1):
        raise InputError(
            f"{what} has the configs {', '.join(by_name):.300}. Add one, after a colon."
        )
    config = by_name[words[0] if is_named else [*defaults, *by_name][0]]
    inside = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    listed = config.get("data_files")
    if isinstance(listed, list) and isinstance(listed[0], dict):
        patterns = {entry["split"]: entry["path"] for entry in listed}
    else:
        patterns = {"train": listed} if listed else {}
    splits = {
        split: matching([inside + p for p in ([paths] if isinstance(paths, str) else paths)], sizes)
        for split, paths in patterns.items()
    } or _by_file_names([file for file in sizes if file.startswith(inside)])
    usual = ["train"] if for_training else ["validation", "test"]
    split = next((word for word in words[is_named:] or usual if word in splits), None)
    if split is None:
        raise InputError(f"{what} has the splits {', '.join(splits):.300}. Add one, after a colon.")
    return splits[split]


def _by_file_names(files: list[str]) -> dict[str, list[str]]:
    splits = {
        split: [file for file in files if re.search(rf"(^|[-._ /\d])({words})[-._ /\d]", file)]
        for split, words in _SPLITS.items()
    }
    return {split: files for split, files in splits.items() if files} or {"train": files}
