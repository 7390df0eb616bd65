"""AWS's PyTorch images. A test holds this table against the SageMaker SDK's."""

from jobsdk.errors import InputError

_MAIN_REGIONS = (
    "ap-northeast-1 ap-northeast-2 ap-south-1 ap-southeast-1 ap-southeast-2 ca-central-1 "
    "eu-central-1 eu-north-1 eu-west-1 eu-west-2 eu-west-3 sa-east-1 us-east-1 us-east-2 "
    "us-west-1 us-west-2 "
)
REGISTRIES = dict.fromkeys(_MAIN_REGIONS.split(), "763104351884") | {
    "af-south-1": "626614931356",
    "ap-east-1": "871362719292",
    "ap-east-2": "975050140332",
    "ap-northeast-3": "364406365360",
    "ap-south-2": "772153158452",
    "ap-southeast-3": "907027046896",
    "ap-southeast-4": "457447274322",
    "ap-southeast-5": "550225433462",
    "ap-southeast-6": "633930458069",
    "ap-southeast-7": "590183813437",
    "ca-west-1": "204538143572",
    "cn-north-1": "727897471807",
    "cn-northwest-1": "727897471807",
    "eu-central-2": "380420809688",
    "eu-south-1": "692866216735",
    "eu-south-2": "503227376785",
    "il-central-1": "780543022126",
    "me-central-1": "914824155844",
    "me-south-1": "217643126080",
    "me-west-1": "124382933778",
    "mx-central-1": "637423239942",
    "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}


def regional_image(region: str, *, gpu: bool) -> str:
    if region not in REGISTRIES:
        raise InputError(f"jobsdk knows no PyTorch image in region={region}. Set image.")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{REGISTRIES[region]}.dkr.ecr.{region}.{domain}/{_name(gpu)}"


def public_image(*, gpu: bool) -> str:
    """The same image, with no AWS login."""
    return f"public.ecr.aws/deep-learning-containers/{_name(gpu)}"


def _name(gpu: bool) -> str:
    return f"pytorch:2.13-{'cu133' if gpu else 'cpu'}-amzn2023-sagemaker"
