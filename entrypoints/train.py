"""The program that a job runs. It reads and writes under /opt/ml, or under $JOBSDK_ROOT."""

import os

from jobsdk.runtime import caches, container, outcome
from jobsdk.runtime.layout import Layout


def main(layout: Layout) -> None:
    os.environ.update(caches.cache_variables(os.environ))
    os.makedirs(os.environ["TMPDIR"], exist_ok=True)
    container.set_up(layout, __file__)
    # Only now, because the libraries read those variables as they are imported.
    from jobsdk.runtime import phases

    work = phases.preflight(layout)
    phases.fetch(work)
    if work.job.script:
        phases.run_script(work)
    else:
        phases.prepare(work)
        phases.train(work)
        phases.export(work)


if __name__ == "__main__":
    outcome.run_job(main)
