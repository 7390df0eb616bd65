"""The job on CPU instances: prepare the data to S3, then start the training job."""

import json
import os

from jobsdk.data import recipe, report
from jobsdk.data.folder import Folder
from jobsdk.data.inputs import everything, find_inputs
from jobsdk.data.writer import Order
from jobsdk.errors import InputError, JobsdkError
from jobsdk.keeping import keep_store
from jobsdk.layout import PREPARE_TO, Layout
from jobsdk.planning import machine
from jobsdk.planning.schedule import count_workers
from jobsdk.progress import Progress, note
from jobsdk.remedies import with_remedy
from jobsdk.runtime import tokens
from jobsdk.runtime.hosts import Hosts
from jobsdk.runtime.workers import read_job

NEXT_REQUEST = "next-request.json"
TOKENIZER = "tokenizer"
_EXPANSION = 4  # of compressed data; it only bounds the workers


def prepare_and_hand_over(layout: Layout) -> None:
    from jobsdk.aws import clients, s3, training

    Progress(phase="prepare").report()
    job, hosts, words = read_job(layout), Hosts.of(layout), layout.channel(TOKENIZER)
    tokens.load(job.region)
    inputs = find_inputs(job, layout)
    tokenizer_files = [path for path in words.rglob("*") if path.is_file()]
    name = recipe.name_recipe(job, tokenizer_files, inputs, recipe.versions_of(inputs))
    folder = Folder(os.environ[PREPARE_TO], job.region, s3.encryption(job.kms_key_id))
    if not folder.location.endswith(f"/{name}/"):
        raise InputError("The data changed after the job was submitted. Submit it again.")
    size = _EXPANSION * sum(source.size for source in everything(inputs))
    workers = count_workers(job, size, machine.count_cpus(), machine.ram_limit())
    order = Order(
        job, words, inputs, folder, name, workers, hosts.rank, len(hosts.names), layout.name
    )
    manifest = keep_store(order)
    if hosts.rank or not manifest:
        return
    for line in report.describe(manifest):
        note(line)
    request = json.loads((layout.channel("job") / NEXT_REQUEST).read_bytes())
    try:
        training.create_job(
            clients.Aws(job.region), request, may_shorten=not job.max_runtime_in_seconds
        )
    except InputError as refusal:
        raise JobsdkError(
            "The data is prepared, and the same submit will now start training at once. It could "
            f"not be started from here: {with_remedy(str(refusal))}"
        ) from None
