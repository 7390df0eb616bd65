"""The program that a job runs. It reads and writes under /opt/ml, or under $JOBSDK_ROOT."""

import os

from jobsdk import caches
from jobsdk.layout import PREPARE_TO, Layout
from jobsdk.runtime import container, deadline, outcome


def main(layout: Layout) -> None:
    deadline.start_clock()
    os.environ.update(caches.cache_variables(os.environ))
    os.makedirs(os.environ["TMPDIR"], exist_ok=True)
    container.set_up(layout, __file__)
    # Only now, because the libraries read those variables as they are imported.
    if PREPARE_TO in os.environ:
        from jobsdk.runtime.handover import prepare_and_hand_over

        prepare_and_hand_over(layout)
        return
    from jobsdk.runtime import phases

    work = phases.preflight(layout)
    if work.job.script:
        work.run(phases.fetch, phases.run_script)
    else:
        work.run(phases.fetch, phases.prepare, phases.train, phases.export)


if __name__ == "__main__":
    outcome.run_job(main)
