"""The instance and the volume for a job."""

import math
from dataclasses import dataclass
from pathlib import Path

from jobsdk.backends.sagemaker.staging import is_streamed
from jobsdk.planning import disk, instances
from jobsdk.planning.facts import Facts
from jobsdk.runtime.caches import DEFAULT_SCRATCH
from jobsdk.runtime.layout import DEFAULT_ROOT, Layout

_PACKAGES_BYTES = 2 * 10**9  # installed at the start, with pip's and triton's caches
_LEAST_VOLUME_GB = 10


@dataclass(frozen=True)
class Sizing:
    writes: list[disk.Write]
    instance: instances.Instance | None
    volume_gb: int
    problems: list[str]


def size(facts: Facts) -> Sizing:
    job, model = facts.job, facts.model
    layout = Layout(Path(DEFAULT_ROOT), Path(DEFAULT_SCRATCH), "job")
    copied = sum(s.size for name, s in facts.channels.items() if not is_streamed(name, s))
    from_hub = model.weight_bytes + sum(model.small_files.values()) if job.from_hub else 0
    writes = [
        disk.Write("channels", layout.channel(""), copied, "instance_type"),
        disk.Write("packages", layout.packages, _PACKAGES_BYTES, "instance_type"),
        # All of it: what this machine has cached is not on that one.
        disk.Write("model download", layout.scratch, from_hub, "instance_type"),
        *disk.produced(job, model, facts.data_bytes, layout),
    ]
    needed = disk.with_headroom(writes)
    needed_gb = math.ceil(needed / 1e9 / instances.USABLE_DISK)
    asked_gb = job.volume_size_in_gb
    room = max(needed, int((asked_gb or 0) * 1e9 * instances.USABLE_DISK))
    roomy = instances.cheapest(job, model, room)
    instance = instances.find_instance(job.instance_type) if job.instance_type else roomy
    if instance is None:
        problem = (
            f"No instance type of known price has room for this job: {needed_gb:,} GB of disk, "
            f"and the whole model on each GPU with method={job.method}. Use method=qlora, or set "
            "instance_type yourself."
        )
        return Sizing(writes, None, needed_gb, [problem])
    problems = instances.shortfalls(instance, job, model, room)
    if problems and roomy:
        problems[-1] += f" instance_type={roomy.name} has room."
    if asked_gb and asked_gb < needed_gb and not instance.nvme_gb:
        problems.append(f"volume_size_in_gb={asked_gb} is under the {needed_gb} GB that it needs.")
    volume_gb = asked_gb or max(needed_gb, _LEAST_VOLUME_GB)
    return Sizing(writes, instance, min(volume_gb, instance.nvme_gb or volume_gb), problems)
