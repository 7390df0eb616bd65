"""A run over time and over all its starts, for its report. Its size is bounded."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from jobsdk.formats import Versioned

_KEPT_SAMPLES = 200


class Sample(NamedTuple):
    """The most bytes that the job held of each since the sample before."""

    seconds: float
    """Of running, so without the time between a stop and the next start."""
    disk: int
    ram: int
    gpu: int


class Restart(BaseModel):
    seconds: float
    step: int | None = None
    """From which training went on, if it came that far."""


class DataReport(BaseModel):
    lines: list[str]
    sample: list[tuple[str, bool]] = []
    """The first example, piece by piece, with whether each is trained."""


class History(Versioned):
    model_config = ConfigDict(frozen=False)

    planned: dict[str, int] = Field(default_factory=dict)
    """The ledger's peaks, by the names in a sample."""
    planned_seconds: tuple[float, float] | None = None
    steps: int | None = None
    task: str | None = None
    """A classifier's, or else how the model is prompted: `sft` with a chat, `text` without."""
    data: DataReport | None = None
    restarts: list[Restart] = Field(default_factory=list)
    samples: list[Sample] = Field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.samples[-1].seconds if self.samples else 0

    def add(self, sample: Sample) -> None:
        """Past the limit, the two that are nearest in time become one, with the peaks of both."""
        samples = self.samples
        samples.append(sample)
        if len(samples) > _KEPT_SAMPLES:
            at = min(
                range(1, len(samples) - 1),
                key=lambda at: samples[at + 1].seconds - samples[at - 1].seconds,
            )
            samples[at : at + 2] = [Sample._make(map(max, samples[at], samples[at + 1]))]
