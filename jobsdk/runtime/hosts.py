"""This host's place among the job's hosts, and the torchrun command that follows from it."""

import json
import sys
import zlib
from dataclasses import dataclass
from typing import Self

from jobsdk.layout import Layout

_SAVE_SECONDS = 110  # SageMaker kills a job 120 s after telling it to stop
# Hosts fetch and prepare at their own pace, and torchrun would give up after 10 minutes. If one
# fails instead, SageMaker ends the others.
_JOIN_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Hosts:
    names: tuple[str, ...] = ("algo-1",)
    current: str = "algo-1"
    interface: str | None = None
    port: int = 0

    @classmethod
    def of(cls, layout: Layout) -> Self:
        if not layout.resource_config.exists():
            return cls()
        config = json.loads(layout.resource_config.read_bytes())
        return cls(
            names=tuple(sorted(config["hosts"])),
            current=config["current_host"],
            interface=config.get("network_interface_name"),
            port=20000 + zlib.crc32(layout.name.encode()) % 10000,  # the same on every host
        )

    @property
    def rank(self) -> int:
        return self.names.index(self.current)

    def python(self, processes: int) -> list[str]:
        """The start of a command that runs a script, or `-m` and a module, in every process."""
        if processes == 1 and len(self.names) == 1:
            return [sys.executable]
        return self.torchrun(processes)

    def torchrun(self, processes: int) -> list[str]:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command.append(f"--shutdown-timeout={_SAVE_SECONDS}")
        if len(self.names) == 1:
            meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            return [*command, *meeting, "--local-addr=127.0.0.1"]
        return [
            *command,
            *(f"--nnodes={len(self.names)}", f"--node-rank={self.rank}"),
            *(f"--master-addr={self.names[0]}", f"--master-port={self.port}"),
            f"--rdzv-conf=timeout={_JOIN_SECONDS}",
        ]

    def variables(self) -> dict[str, str]:
        if len(self.names) == 1 or not self.interface:
            return {}
        meeting = {"MASTER_ADDR": self.names[0], "MASTER_PORT": str(self.port)}
        return meeting | dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), self.interface)
