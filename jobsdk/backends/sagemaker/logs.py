"""A training job's CloudWatch streams as one growing log."""

from contextlib import suppress

from jobsdk.aws.clients import Aws, Denied, Refused
from jobsdk.backends.records import CPU_JOB_SUFFIX
from jobsdk.errors import Unreachable
from jobsdk.progress import NOTE_PREFIX

GROUP = "/aws/sagemaker/TrainingJobs"
_FIRST_HOST = "algo-1"


class CloudLog:
    def __init__(self, aws: Aws, job_name: str) -> None:
        self._aws = aws
        self._name = job_name
        self._tokens: dict[str, str] = {}
        self._denied = False
        self.content = bytearray()
        self.has_answered = False

    def update(self) -> bool:
        """Add what is new, and say whether that was all. What is missed comes the next time."""
        events: list[tuple[int, str]] = []
        try:
            # Listed every time, because a restart or a late host adds a stream.
            listing = {"logGroupName": GROUP, "logStreamNamePrefix": self._name}
            with suppress(Refused):  # no group until the account's first job has written
                for stream in self._aws.pages(
                    "logs", "describe_log_streams", "logStreams", **listing
                ):
                    if (
                        stream["logStreamName"].partition("/")[0].removesuffix(CPU_JOB_SUFFIX)
                        == self._name
                    ):
                        self._read(stream["logStreamName"], events)
        except Unreachable:
            return False
        except Denied as error:
            if not self._denied:
                events.append((0, f"{NOTE_PREFIX}The job's log cannot be shown. {error}"))
            self._denied = True
        finally:
            for _, line in sorted(events, key=lambda event: event[0]):
                self.content += line.encode(errors="replace") + b"\n"
        self.has_answered = True
        return True

    def _read(self, stream: str, events: list[tuple[int, str]]) -> None:
        host = stream.partition("/")[2].rpartition("-")[0]
        label = "" if host == _FIRST_HOST else f"[{host}] "
        while True:
            token = self._tokens.get(stream)
            page = self._aws.call(
                "logs",
                "get_log_events",
                logGroupName=GROUP,
                logStreamName=stream,
                startFromHead=True,
                **{"nextToken": token} if token else {},
            )
            events += [(e["timestamp"], label + e["message"].rstrip("\n")) for e in page["events"]]
            self._tokens[stream] = page["nextForwardToken"]
            if page["nextForwardToken"] == token:  # an empty page is not the end; this is
                return
