"""AWS on loopback: moto, with a SageMaker that checks requests and really runs them."""

import json
import logging
import re
import threading
import time
from collections import defaultdict

import boto3
import botocore.session
import regex
from moto.core.model_instances import reset_model_data
from moto.ec2.models.instance_types import INSTANCE_TYPES
from moto.moto_api._internal.models import moto_api_backend
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from standin_job import TrainingJob

_SHAPE = botocore.session.get_session().get_service_model("sagemaker").shape_for
_TRUST = {"Effect": "Allow", "Principal": {"Service": "sagemaker.amazonaws.com"}}
logging.getLogger("werkzeug").setLevel(logging.ERROR)


class AwsError(Exception):
    def __init__(self, code, message="", status=400):
        self.code, self.message, self.status = code, message, status


class StandIn:
    REGION = "eu-west-1"
    ACCOUNT = "123456789012"
    BUCKET = f"sagemaker-{REGION}-{ACCOUNT}"

    def __init__(self, folder):
        self.folder = folder
        self.jobs = {}
        self.runs_jobs = True
        self.image_environment = {}
        self.late_hosts = {}  # seconds by which each starts after the others
        self.quotas = {}
        self.prices = {}  # dollars an hour, by instance type
        self.calls = []  # (service, operation or HTTP method, path), by the client only
        # By operation or service: functions of (request, answer) that the next calls go through.
        self.faults = defaultdict(list)
        self.denied = set()  # services and operations that the client may not use
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, Request.application(self._serve), threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.s3, self.logs, self.iam = map(self.client, ("s3", "logs", "iam"))
        trust = json.dumps({"Statement": [_TRUST | {"Action": "sts:AssumeRole"}]})
        role = self.iam.create_role(RoleName="job", Path="/ml/", AssumeRolePolicyDocument=trust)
        self.role = role["Role"]["Arn"]
        return self

    def __exit__(self, *_):
        for job in self.jobs.values():
            job.abandon()
        self._server.shutdown()
        moto_api_backend.reset()
        reset_model_data()

    def client(self, service, region=REGION):
        session = boto3.Session("standin", "test", region_name=region)
        return session.client(service, endpoint_url=self.url)

    def put(self, objects, bucket="data", region=REGION):
        if bucket not in [known["Name"] for known in self.s3.list_buckets()["Buckets"]]:
            place = {"LocationConstraint": region}
            self.client("s3", region).create_bucket(Bucket=bucket, CreateBucketConfiguration=place)
        for key, content in objects.items():
            self.s3.put_object(Bucket=bucket, Key=key, Body=content)

    def objects(self, uri):
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [f"s3://{bucket}/{item['Key']}" for item in pages.search("Contents") if item]

    def read(self, uri):
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        return self.s3.get_object(Bucket=bucket, Key=key)["Body"].read()

    def _serve(self, request):
        signed = re.search(r"=(\w+)/\d+/[\w-]+/([\w-]+)/", request.headers["Authorization"])
        caller, service = signed.groups()
        operation = request.headers.get("X-Amz-Target", request.method).rpartition(".")[2]

        def answer():
            if service in ("sagemaker", "servicequotas", "pricing"):
                return _json(getattr(self, operation)(json.loads(request.get_data())))
            return Response.from_app(self._moto, request.environ)

        try:
            if caller != "client":
                return answer()
            self.calls.append((service, operation, request.path))
            if {service, operation} & self.denied:
                raise AwsError("AccessDeniedException", "not authorized", 403)
            faults = self.faults[operation] or self.faults[service]
            return faults.pop(0)(request, answer) if faults else answer()
        except AwsError as error:
            request.get_data()
            if "X-Amz-Target" in request.headers:
                return _json({"__type": error.code, "message": error.message}, error.status)
            body = f"<Error><Code>{error.code}</Code></Error>"
            body = body if service == "s3" else f"<ErrorResponse>{body}</ErrorResponse>"
            return Response(body, error.status)

    def CreateTrainingJob(self, request):
        _validate(request, _SHAPE("CreateTrainingJobRequest"))
        _validate_rules(request)
        name = request["TrainingJobName"]
        if name in self.jobs:
            raise AwsError("ResourceInUse", "Training job names must be unique")
        for channel in request["InputDataConfig"]:
            if not self.objects(uri := channel["DataSource"]["S3DataSource"]["S3Uri"]):
                raise AwsError("ValidationException", f"No S3 objects found under {uri}")
        self.jobs[name] = TrainingJob(self, request)
        return {"TrainingJobArn": self.jobs[name].description["TrainingJobArn"]}

    def DescribeTrainingJob(self, request):
        if request["TrainingJobName"] not in self.jobs:
            raise AwsError("ValidationException", "Requested resource not found.")
        return dict(self.jobs[request["TrainingJobName"]].description)

    def StopTrainingJob(self, request):
        if self.DescribeTrainingJob(request)["TrainingJobStatus"] != "InProgress":
            raise AwsError("ValidationException", "The request was rejected: the job has ended.")
        self.jobs[request["TrainingJobName"]].stop("Stopped")
        return {}

    def ListTrainingJobs(self, request):
        """One to a page."""
        names = [name for name in reversed(self.jobs) if request["NameContains"] in name]
        at = int(request.get("NextToken", 0))
        page = [{"TrainingJobName": name, "CreationTime": time.time()} for name in names[at:][:1]]
        return {"TrainingJobSummaries": page} | ({"NextToken": str(at + 1)} if page else {})

    def ListServiceQuotas(self, _):
        quotas = self.quotas.items()
        return {"Quotas": [{"QuotaName": n, "QuotaCode": "L-1", "Value": v} for n, v in quotas]}

    def GetProducts(self, request):
        """Each type's price for training, and then for hosting, in this region alone."""
        here = any(f["Value"] == self.REGION for f in request["Filters"])
        products = [
            {
                "product": {"attributes": {"usagetype": f"EU-{use}:{name}"}},
                "terms": {"OnDemand": {"a": {"priceDimensions": {"b": {"pricePerUnit": usd}}}}},
            }
            for name, price in self.prices.items()
            for use, usd in (("Train", {"USD": str(price)}), ("Host", {"USD": "999"}))
        ]
        return {"PriceList": list(map(json.dumps, products)) * here}


def error(code, message="", status=400):
    """A fault that answers with an error."""

    def fault(_request, _answer):
        raise AwsError(code, message, status)

    return fault


def _json(value, status=200):
    return Response(json.dumps(value), status, content_type="application/x-amz-json-1.1")


def _validate(value, shape):
    rules = shape.metadata
    size = value if isinstance(value, int) else len(value)
    if not (
        rules.get("min", size) <= size <= rules.get("max", size)
        and value in rules.get("enum", [value])
        and all(name in value for name in rules.get("required", ()))
        and ("pattern" not in rules or regex.fullmatch(rules["pattern"], value))
    ):
        raise AwsError("ValidationException", f"{value!r} is not a valid {shape.name}")
    for key in value if isinstance(value, dict | list) else ():
        if shape.type_name == "structure":
            _validate(value[key], shape.members[key])
        elif shape.type_name == "map":
            _validate(key, shape.key)
            _validate(value[key], shape.value)
        else:
            _validate(key, shape.member)


def _validate_rules(request):
    """What the API's prose demands beyond its shapes. Disk sizes are EC2's, not jobsdk's."""
    resources, limits = request["ResourceConfig"], request["StoppingCondition"]
    ec2 = INSTANCE_TYPES[resources["InstanceType"].removeprefix("ml.")]
    nvme = ec2.get("InstanceStorageInfo", {}).get("TotalSizeInGB")
    spot = request.get("EnableManagedSpotTraining", False)
    sources = [
        (c.get("InputMode"), c["DataSource"]["S3DataSource"]) for c in request["InputDataConfig"]
    ]
    broken = {
        "Invalid VolumeSizeInGB": nvme and resources["VolumeSizeInGB"] > nvme,
        "VolumeKmsKeyId is not for NVMe": nvme and "VolumeKmsKeyId" in resources,
        "MaxWaitTimeInSeconds is for spot": spot != ("MaxWaitTimeInSeconds" in limits),
        "MaxWaitTimeInSeconds is too low": spot
        and limits.get("MaxWaitTimeInSeconds", 0) < limits["MaxRuntimeInSeconds"],
        "MaxRuntimeInSeconds is over 28 days": limits["MaxRuntimeInSeconds"] > 28 * 86400,
        "No warm pool with spot": spot and "KeepAlivePeriodInSeconds" in resources,
        "FastFile takes prefixes": any(
            mode == "FastFile" and source["S3DataType"] != "S3Prefix" for mode, source in sources
        ),
    }
    for message, is_broken in broken.items():
        if is_broken:
            raise AwsError("ValidationException", message)
