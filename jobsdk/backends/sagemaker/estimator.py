"""A request as the SageMaker SDK's `ModelTrainer`."""

import os
import shlex
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from botocore import xform_name

from jobsdk.aws import s3
from jobsdk.backends.sagemaker.launch import Launch
from jobsdk.errors import InputError

if TYPE_CHECKING:
    from sagemaker.train import ModelTrainer


def make_estimator(launch: Launch) -> "ModelTrainer":
    try:
        from sagemaker.core.helper.session_helper import Session
        from sagemaker.core.training import configs
        from sagemaker.train import ModelTrainer
    except ImportError:
        raise InputError(
            "estimator() needs AWS's SDK. In jobsdk's folder, run: pip install '.[sagemaker]'"
        ) from None

    launch.upload()
    request = _snake_case(launch.request)
    algorithm = request["algorithm_specification"]
    bucket, prefix = s3.split(launch.staging.prefix)
    # The SDK's check of the role asks for EC2 actions that only a job in a VPC needs.
    with patch.dict(os.environ, SAGEMAKER_VALIDATE_ROLE="false"):
        trainer = ModelTrainer(
            sagemaker_session=Session(boto_session=launch.aws.session, default_bucket=bucket),
            input_s3_key_prefix=prefix + "sdk",
            base_job_name=request["training_job_name"],
            role=request["role_arn"],
            training_image=algorithm["training_image"],
            training_input_mode=algorithm["training_input_mode"],
            # The SDK starts this from a shell script that passes on no signal, hence exec.
            source_code=configs.SourceCode(
                command="exec " + shlex.join(algorithm["container_entrypoint"])
            ),
            input_data_config=[configs.Channel(**c) for c in request["input_data_config"]],
            output_data_config=configs.OutputDataConfig(**request["output_data_config"]),
            checkpoint_config=configs.CheckpointConfig(**request["checkpoint_config"]),
            stopping_condition=configs.StoppingCondition(**request["stopping_condition"]),
            compute=configs.Compute(
                **request["resource_config"],
                enable_managed_spot_training=request["enable_managed_spot_training"],
            ),
            networking=configs.Networking(
                **request.get("vpc_config", {}),
                enable_network_isolation=request["enable_network_isolation"],
            ),
            environment=launch.request["Environment"],
            tags=[configs.Tag(**tag) for tag in request["tags"]],
        )
    metrics = [configs.MetricDefinition(**metric) for metric in algorithm["metric_definitions"]]
    return trainer.with_metric_definitions(metrics)


def _snake_case(value: Any) -> Any:
    if isinstance(value, dict):
        return {xform_name(key): _snake_case(member) for key, member in value.items()}
    return list(map(_snake_case, value)) if isinstance(value, list) else value
