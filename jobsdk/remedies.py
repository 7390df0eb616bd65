"""Failures that are known by their text, and what to do about each."""

import re

# The last two are all that torch.save says of it.
FULL_DISK = (
    "No space left on device|Insufficient disk space|"
    "inline_container.*(unexpected pos|write failed)"
)
_REMEDIES = {
    r"ResourceLimitExceeded|service limit": (
        "Your account's quota is too low. Ask for more in the Service Quotas console, under "
        "Amazon SageMaker, or set another instance_type or region."
    ),
    r"CapacityError|Insufficient capacity": (
        "AWS has no such instance free. Try again later, or set another instance_type or region."
    ),
    FULL_DISK: (
        "The disk is full. Free some, or move output or scratch. On SageMaker raise "
        "volume_size_in_gb or, where the disk is fixed, set a larger instance_type."
    ),
    r"instance type with more memory|Signal 9 \(SIGKILL\) received": (
        "The host ran out of RAM. Lower processes, or set an instance_type with more."
    ),
    r"out of memory|can't allocate memory": (
        "Memory ran out. Lower max_length, set trainer_args.per_device_train_batch_size=1, "
        "or use method=qlora."
    ),
    r"collective operation timeout|Socket Timeout|DistStoreError|Timed out waiting \d+ms": (
        "A rank timed out waiting for another. Look in the log for the first error on any host; "
        "if one was only slow, raise trainer_args.ddp_timeout."
    ),
}


def with_remedy(cause: str, log: str = "") -> str:
    """The remedy comes first, since SageMaker keeps only the start of a failure's text. A rank that
    is aborted leaves no cause, and then the sign is looked for in the `log`."""
    if any(remedy in cause for remedy in _REMEDIES.values()):
        return cause
    for sign, remedy in _REMEDIES.items():
        if re.search(sign, f"{cause}\n{log}", re.IGNORECASE):
            return f"{remedy} ({cause})"
    return cause
