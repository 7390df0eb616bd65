"""One training job of the stand-in. Each host is a mount namespace with its own /opt/ml."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from contextlib import suppress
from pathlib import Path

from shell import require_mounts

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
# The "image": this Python with its packages, but without the installed jobsdk.
IMAGE_ENVIRONMENT = {
    "PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin",
    "PYTHONPATH": sysconfig.get_path("purelib"),
    "OMP_NUM_THREADS": "1",
}
_BOOT = """
set -e
sleep "$LATE"
mkdir opt home; mount --rbind /opt opt; mount -t tmpfs none /opt
for entry in opt/*; do [ "$entry" = opt/ml ] || ln -s "$PWD/$entry" /opt/; done
mkdir -p /opt/ml /tmp/jobsdk
mount --bind ml /opt/ml; mount --bind tmp /tmp/jobsdk; mount --bind hosts /etc/hosts
mount -t tmpfs -o size=64k none home
HOME=$PWD/home; export HOME; cd /; exec "$@"
"""


class TrainingJob:
    def __init__(self, aws, request):
        self.request, self._aws, self._name = request, aws, request["TrainingJobName"]
        self._results = f"{request['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{self._name}"
        account = f"arn:aws:sagemaker:{aws.REGION}:{aws.ACCOUNT}"
        self.description = request | {
            "TrainingJobArn": f"{account}:training-job/{self._name}",
            "TrainingJobStatus": "InProgress",
            "SecondaryStatus": "Starting",
            "CreationTime": time.time(),
            "ModelArtifacts": {"S3ModelArtifacts": f"{self._results}/output/model"},
        }
        self._hosts = [f"algo-{n + 1}" for n in range(request["ResourceConfig"]["InstanceCount"])]
        self._processes, self._stopped_as, self._interrupted = [], None, False
        self._thread = threading.Thread(target=self._run if aws.runs_jobs else None, daemon=True)
        self._thread.start()

    def stop(self, secondary_status):
        self._stopped_as = secondary_status
        self.description["TrainingJobStatus"] = "Stopping"
        for process in self._processes:
            process.terminate()

    def interrupt(self):
        """As spot does: the hosts are gone at once, and new ones start from what is in S3."""
        self._interrupted = True
        self._kill()

    def abandon(self):
        self._stopped_as = "Stopped"
        self._kill()
        self._thread.join()

    def end(self, status, secondary=None, **more):
        more |= {"SecondaryStatus": secondary or status, "TrainingEndTime": time.time() - 60}
        self.description |= more | {"TrainingJobStatus": status}

    def _kill(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _run(self):
        self.description["TrainingStartTime"] = began = time.time()
        for attempt in range(10):
            self._interrupted = False
            roots = [self._aws.folder / self._name / f"{h}.{attempt}" for h in self._hosts]
            codes = self._attempt(roots)
            if not self._interrupted:
                break
            self.description["SecondaryStatus"] = "Interrupted"
        for root in roots:
            self._mirror(root / "ml/model", f"{self._results}/output/model/", {})
            self._mirror(root / "ml/output/data", f"{self._results}/output/data/", {})
        seconds = int(time.time() - began) + 1
        billed = seconds // 3 if self.request.get("EnableManagedSpotTraining") else seconds
        self.description |= {"TrainingTimeInSeconds": seconds, "BillableTimeInSeconds": billed}
        if self._stopped_as:
            return self.end("Stopped", self._stopped_as)
        if not any(codes):
            return self.end("Completed")
        files = (root / "ml/output/failure" for root in roots)
        text = next((file.read_text()[:1024] for file in files if file.exists()), "")
        return self.end("Failed", FailureReason=f"AlgorithmError: {text}, exit code: {max(codes)}")

    def _attempt(self, roots):
        self.description["SecondaryStatus"] = "Downloading"
        for host, root in zip(self._hosts, roots, strict=True):
            self._lay_out(host, root)
        self._processes = [self._start(root) for root in roots if not self._stopped_as]
        self.description["SecondaryStatus"] = "Training"
        pumps = [
            threading.Thread(target=self._pump_log, args=pair)
            for pair in zip(self._hosts, self._processes, strict=False)
        ]
        for pump in pumps:
            pump.start()
        sent, running = [{} for _ in roots], True
        while running:
            time.sleep(0.2)
            codes = [process.poll() for process in self._processes]
            running = None in codes
            if any(codes) and not self._stopped_as:
                self._kill()
            for root, known in zip(roots, sent, strict=True):
                if not self._interrupted:
                    self._mirror(root / "ml/checkpoints", self._checkpoints, known)
        for pump in pumps:
            pump.join()
        return codes

    @property
    def _checkpoints(self):
        config = self.request.get("CheckpointConfig", {"S3Uri": f"{self._results}/unused"})
        return config["S3Uri"].rstrip("/") + "/"

    def _lay_out(self, host, root):
        for folder in ("tmp", "ml/input/config", "ml/model", "ml/checkpoints", "ml/output/data"):
            (root / folder).mkdir(parents=True)
        names = "".join(f"127.0.0.{n + 1} {name}\n" for n, name in enumerate(self._hosts))
        (root / "hosts").write_text(Path("/etc/hosts").read_text() + names)
        resources = {"current_host": host, "hosts": self._hosts, "network_interface_name": "lo"}
        resources["current_instance_type"] = self.request["ResourceConfig"]["InstanceType"]
        channels = {channel["ChannelName"]: channel for channel in self.request["InputDataConfig"]}
        configs = {"resourceconfig": resources, "inputdataconfig": channels, "hyperparameters": {}}
        for name, content in configs.items():
            (root / f"ml/input/config/{name}.json").write_text(json.dumps(content))
        for name, channel in channels.items():
            source = channel["DataSource"]["S3DataSource"]
            base, uris = source["S3Uri"], self._aws.objects(source["S3Uri"])
            if source["S3DataType"] == "ManifestFile":
                head, *keys = json.loads(self._aws.read(source["S3Uri"]))
                base, uris = head["prefix"], [head["prefix"] + key for key in keys]
            self._copy_in(uris, base, root / "ml/input/data" / name)
        restored = self._aws.objects(self._checkpoints)
        self._copy_in(restored, self._checkpoints, root / "ml/checkpoints")

    def _copy_in(self, uris, base, folder):
        for uri in uris:
            path = folder / (uri.removeprefix(base).lstrip("/") or uri.rpartition("/")[2])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._aws.read(uri))

    def _start(self, root):
        require_mounts()
        algorithm = self.request["AlgorithmSpecification"]
        command = algorithm["ContainerEntrypoint"] + algorithm.get("ContainerArguments", [])
        environment = IMAGE_ENVIRONMENT | self._aws.image_environment | self.request["Environment"]
        environment |= {"TRAINING_JOB_NAME": self._name, "AWS_EC2_METADATA_DISABLED": "true"}
        environment["LATE"] = str(self._aws.late_hosts.get(root.stem, 0))
        isolated = self.request.get("EnableNetworkIsolation", False)
        if not isolated:
            environment |= {"AWS_ACCESS_KEY_ID": "job", "AWS_SECRET_ACCESS_KEY": "test"}
            environment |= {"AWS_ENDPOINT_URL": self._aws.url}
        unshare = ["unshare", "--map-root-user", "--mount", *["--net"] * isolated]
        return subprocess.Popen(
            [*unshare, "sh", "-c", _BOOT, "sh", *command],
            cwd=root,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def _pump_log(self, host, process):
        logs = self._aws.logs
        stream = {
            "logGroupName": LOG_GROUP,
            "logStreamName": f"{self._name}/{host}-{time.time_ns()}",
        }
        with suppress(logs.exceptions.ResourceAlreadyExistsException):
            logs.create_log_group(logGroupName=LOG_GROUP)
        logs.create_log_stream(**stream)
        with process.stdout as lines:
            for line in filter(str.strip, lines):
                event = {"timestamp": int(time.time() * 1000), "message": line.rstrip("\n")}
                logs.put_log_events(**stream, logEvents=[event])

    def _mirror(self, folder, uri, sent):
        """File by file, whole or not, and a local delete deletes in S3."""
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        present = {os.path.join(top, name) for top, _, names in os.walk(folder) for name in names}
        for path in sorted(present | set(sent)):
            place = {"Bucket": bucket, "Key": prefix + os.path.relpath(path, folder)}
            try:
                if sent.get(path) != (changed := os.stat(path).st_mtime_ns):
                    self._aws.s3.put_object(**place, Body=Path(path).read_bytes())
                    sent[path] = changed
            except FileNotFoundError:
                self._aws.s3.delete_object(**place)
                sent.pop(path, None)
