"""SageMaker's Triton image: where each region keeps it, and the GPU driver that it needs."""

import logging
import os
import re

from triton_parity.core.errors import InputError
from triton_parity.core.triton.releases import Release

log = logging.getLogger(__name__)

# The tags and accounts are those that the SageMaker Python SDK lists.
NEWEST_RELEASE = "26.05"
_NEWEST_RELEASE_IN_CHINA = "25.04"
_MAIN_ACCOUNT_REGIONS = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"),
    *("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3"),
    *("ap-northeast-1", "ap-northeast-2", "ap-south-1", "ap-southeast-1", "ap-southeast-2"),
)
_ACCOUNTS = {
    **dict.fromkeys(_MAIN_ACCOUNT_REGIONS, "763104351884"),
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
    "mx-central-1": "637423239942",
}
_FIRST_CUDA_12 = Release("23.01")
_FIRST_CUDA_13 = Release("25.08")


def uri(region: str | None, release: Release) -> str:
    """Return the image's address in a region, by default the one in the environment."""
    region = region or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"
    if not re.fullmatch(r"[a-z]{2,4}(-[a-z]+)+-[0-9]+", region):
        raise InputError(f"'{region}' is not an AWS region.", "Write one such as us-east-1.")
    if region not in _ACCOUNTS:
        raise InputError(
            f"The account that holds SageMaker's Triton image in {region} is not known.",
            "Check --region, or pass the image's URI with --image.",
        )
    in_china = region.startswith("cn-")
    newest = _NEWEST_RELEASE_IN_CHINA if in_china else NEWEST_RELEASE
    if release > Release(newest):
        log.warning(
            f"The newest known tag of SageMaker's Triton image in {region} is {newest}. "
            f"Check that {release} exists there, or pass --release {newest}."
        )
    domain = "amazonaws.com.cn" if in_china else "amazonaws.com"
    return f"{_ACCOUNTS[region]}.dkr.ecr.{region}.{domain}/sagemaker-tritonserver:{release}-py3"


def inference_ami_version(release: Release) -> str | None:
    """Return the host image whose driver fits this release's CUDA, or None if the default does."""
    if release >= _FIRST_CUDA_13:
        return "al2023-ami-sagemaker-inference-gpu-4-1"
    if release >= _FIRST_CUDA_12:
        return "al2-ami-sagemaker-inference-gpu-3-1"
    return None
