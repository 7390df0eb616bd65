"""Hold a request against botocore's model. botocore itself checks no maximum, pattern or enum."""

from collections.abc import Iterator, Mapping
from typing import Any

import regex  # the model's patterns use \p{L}

from jobsdk.errors import InputError, did_you_mean

# The setting behind each part of the request that a user can get wrong. The first match counts.
_SETTINGS = {
    "RoleArn": "role",
    "TrainingImage": "image",
    "KmsKeyId": "kms_key_id",
    "KeepAlive": "keep_alive_period_in_seconds",
    "TrainingPlanArn": "training_plan_arn",
    "InstanceType": "instance_type",
    "Subnets": "subnets",
    "SecurityGroupIds": "security_group_ids",
    "Environment": "environment",
    "Tags": "tags",
    "InputDataConfig": "the S3 location",
    "S3": "output",
}


def check_request(request: Mapping[str, Any], service_model: Any) -> None:
    shape = service_model.operation_model("CreateTrainingJob").input_shape
    problems = []
    for path, problem in _problems(request, shape, "request"):
        setting = next((name for part, name in _SETTINGS.items() if part in path), None)
        problems.append(f"{path} {problem}" + (f" Change {setting}." if setting else ""))
    if problems:
        raise InputError("SageMaker would refuse this job:\n" + "\n".join(problems))


def _problems(value: Any, shape: Any, path: str) -> Iterator[tuple[str, str]]:
    rules = shape.metadata
    if shape.type_name == "structure":
        for name in set(rules.get("required", ())) - set(value):
            yield f"{path}.{name}", "is missing."
        for name, member in value.items():
            if name in shape.members:
                yield from _problems(member, shape.members[name], f"{path}.{name}")
            else:
                yield f"{path}.{name}", "is unknown to this boto3. Upgrade it."
        return
    is_number = isinstance(value, int | float)
    size = value if is_number else len(value)
    if not rules.get("min", size) <= size <= rules.get("max", size):
        limit = (
            f"least is {rules['min']}"
            if size < rules.get("min", size)
            else f"most is {rules['max']}"
        )
        yield path, f"{'is' if is_number else 'has a length of'} {size}; the {limit}."
    elif "enum" in rules and value not in rules["enum"]:
        yield path, f"cannot be {value!r}.{did_you_mean(value, rules['enum'])}"
    elif "pattern" in rules and not regex.fullmatch(rules["pattern"], value):
        yield path, f"is {value!r:.100}, and must match {rules['pattern']}."
    if shape.type_name == "list":
        for index, member in enumerate(value):
            yield from _problems(member, shape.member, f"{path}[{index}]")
    if shape.type_name == "map":
        for name, member in value.items():
            yield from _problems(name, shape.key, f"{path}.{name:.60}")
            yield from _problems(member, shape.value, f"{path}.{name:.60}")
