"""A model's shapes from the first bytes of its weight files: on the Hub, in a folder or on S3."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import huggingface_hub as hub
from huggingface_hub.errors import SafetensorsParsingError
from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError
from pydantic_core import from_json

from jobsdk.data.sources import Reader
from jobsdk.errors import InputError, Unreadable
from jobsdk.planning import shapes
from jobsdk.planning.model import ModelFiles, explain_hub_errors
from jobsdk.planning.shapes import Config, Shapes, Tensor

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class _Entry(BaseModel, from_attributes=True):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[int, int]


_HEADER = TypeAdapter(dict[str, _Entry])


def read_shapes(model: ModelFiles) -> Shapes:
    config = Config(model.config)
    if model.job.from_scratch:
        return shapes.from_config_alone(config)
    # A quantised file's shapes are those of its packed bytes.
    if not config.quantised and all(name.endswith(".safetensors") for name in model.weights):
        read = Reader(model.source.folder if model.source else f"{model.folder}/", model.job.region)
        with suppress(Unreadable), ThreadPoolExecutor(16) as pool:
            headers = pool.map(lambda name: _read_header(model, read, name), model.weights)
            tensors = {
                name: Tensor(entry.shape, int(re.findall(r"\d+|$", entry.dtype)[0] or 8) / 8)
                for header in headers
                for name, entry in header.items()
            }
            return shapes.from_tensors(config, tensors)
    return shapes.from_config(config, model.tensor_names, model.weight_bytes)


def _read_header(model: ModelFiles, read: Reader, name: str) -> dict[str, _Entry]:
    job, size = model.job, model.weights[name]
    damaged = f"{name} of model={job.model} is not a whole safetensors file. Copy it again."
    try:
        if model.commit and not (model.folder / name).exists():
            with explain_hub_errors(job, model.access):
                found = hub.parse_safetensors_file_metadata(
                    job.model, name, revision=model.commit, token=model.access.token
                )
            return _HEADER.validate_python(found.tensors)
        length = int.from_bytes(read(name, 0, min(size, 8)), "little")
        if not 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
            raise InputError(damaged)
        fields = from_json(read(name, 8, 8 + length))
        header = _HEADER.validate_python({k: v for k, v in fields.items() if k != "__metadata__"})
    except (SafetensorsParsingError, ValidationError, AttributeError):
        raise InputError(damaged) from None
    except ValueError as error:
        raise error if isinstance(error, InputError) else InputError(damaged) from None
    if any(8 + length + entry.data_offsets[1] > size for entry in header.values()):
        raise InputError(damaged)
    return header
