"""From a plan to its requests, their inputs on S3, and the first job."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from jobsdk.aws import s3
from jobsdk.aws.account import Account
from jobsdk.aws.clients import Aws
from jobsdk.aws.training import create_job
from jobsdk.backends.records import Record
from jobsdk.backends.sagemaker.offers import Offer
from jobsdk.backends.sagemaker.request import Booking, build_cpu_request, build_request
from jobsdk.backends.sagemaker.staging import Channel, Staging
from jobsdk.backends.sagemaker.validation import check_request
from jobsdk.data import report
from jobsdk.data.folder import Folder
from jobsdk.data.inputs import everything
from jobsdk.errors import InputError
from jobsdk.folders import home
from jobsdk.keeping import copy_store, find_store
from jobsdk.keys import on_s3
from jobsdk.locations import is_remote
from jobsdk.planning.code import own_code
from jobsdk.planning.facts import Facts, job_file
from jobsdk.preparation import prepare_here
from jobsdk.remedies import with_remedy
from jobsdk.runtime import handover


class Launch:
    """Making one only reads from AWS. `upload` and `create` write."""

    def __init__(
        self,
        facts: Facts,
        name: str,
        offer: Offer,
        secrets: tuple[str, ...],
        checkpoints: str | None,
    ) -> None:
        """`checkpoints` are those of an earlier job, on S3."""
        self.aws = Aws(facts.job.region)
        self._account = Account(self.aws)
        self.job = job = facts.job.replace(
            region=self.aws.region, instance_type=offer.instance.name
        )
        self._facts = facts = replace(facts, job=job, disk_is_short=offer.disk_is_short)
        role, output = self._account.find_role(job.role), self._find_output()
        own = f"s3://{s3.split(output)[0]}/jobsdk/"
        scratch = f"{job.scratch}".rstrip("/") + "/" if on_s3(job.scratch) else None
        self.staging = staging = Staging(scratch or own + "inputs/")
        stores, inside, self._store = f"{scratch or own}stores/", job, None
        channels = {name: staging.add_source(name, s) for name, s in facts.channels.items()}
        if facts.preparer in ("client", "cpu job"):
            self._store = Folder(stores + facts.recipe, job.region, self._upload_options)
            inside = job.replace(data=self._store.location, eval_data=None)
            if offer.forecast.store_bytes:
                channels["train"] = Channel(self._store.location)
        code = {"code": Channel(staging.add(own_code()))}
        channels = code | {"job": Channel(staging.add({"job.json": job_file(inside)}))} | channels
        checkpoints = checkpoints or f"{output}{name}/checkpoints/"
        booking = Booking(
            name, self.aws.region, role, output, checkpoints, stores, channels, offer, secrets
        )
        self.request = self._first_request = build_request(job, booking)
        shapes = self.aws.client("sagemaker").meta.service_model
        check_request(self.request, shapes)
        self._is_stored = bool(self._store and find_store(self._store, facts.recipe))
        if offer.cpu_job and self._store and not self._is_stored:
            booking = replace(booking, channels=code | self._stage_cpu_job())
            self._first_request = build_cpu_request(
                job, booking, offer.cpu_job, self._store.location
            )
            check_request(self._first_request, shapes)

    def _find_output(self) -> str:
        job = self.job
        given = [("output", job.output), ("scratch", job.scratch), ("model", job.model)]
        sources = [*everything(self._facts.inputs), *self._facts.own.channels.values()]
        given += [(source.setting, source.folder) for source in sources]
        for setting, location in given:
            if location and on_s3(location):
                s3.check_region(self.aws, location, setting)
        self._bucket_exists = on_s3(job.output) or self._account.default_bucket_exists()
        self._upload_options = s3.encryption(job.kms_key_id)
        if on_s3(job.output):
            return str(job.output).rstrip("/") + "/"
        self._upload_options["ExpectedBucketOwner"] = self._account.id
        return f"s3://{self._account.default_bucket}/jobsdk/runs/"

    def _stage_cpu_job(self) -> dict[str, Channel]:
        model, staging, versions = self._facts.model, self.staging, self._facts.versions
        orders = {
            "job.json": job_file(self.job),
            handover.NEXT_REQUEST: json.dumps(self.request).encode(),
        }
        tokenizer = {
            path.relative_to(model.folder).as_posix(): path for path in model.tokenizer_files
        }
        local = (
            source for source in everything(self._facts.inputs) if not is_remote(source.folder)
        )
        return {
            "job": Channel(staging.add(orders)),
            handover.TOKENIZER: Channel(staging.add(tokenizer)),
            **{s.channel: staging.add_source(s.channel, s, versions[s.channel]) for s in local},
        }

    def upload(self) -> None:
        """Local data is prepared first, so that a bad row has cost nothing."""
        facts, here = self._facts, None
        if self._is_stored:
            print("The data is prepared on S3 already.", file=sys.stderr)
        elif facts.preparer == "client":
            scratch = None if on_s3(self.job.scratch) else self.job.scratch
            here = Folder(Path(scratch or home(), "stores", facts.recipe))
            print(*report.describe(prepare_here(facts, here, "scratch")), sep="\n", file=sys.stderr)
        if not self._bucket_exists:
            self._account.create_default_bucket()
        self.staging.upload(self.aws, self._upload_options)
        if here and self._store:
            copy_store(here, self._store)
            if not self.job.scratch or on_s3(self.job.scratch):
                shutil.rmtree(here.location, ignore_errors=True)

    def create(self, record: Record) -> None:
        # First, so that a job is on record even if this process dies waiting for the reply.
        record.publish()
        try:
            create_job(
                self.aws, self._first_request, may_shorten=not self.job.max_runtime_in_seconds
            )
        except InputError as refusal:
            record.discard()
            raise InputError(with_remedy(str(refusal))) from None
