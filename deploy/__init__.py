"""Deploying a validated model: PyTriton, Python models, MMS handlers, SageMaker and KServe."""

from triton_parity.core.triton.serving_options import QueuePolicy, TimeoutAction
from triton_parity.deploy.kserve_service import InferenceService, kserve
from triton_parity.deploy.python_backend.conda_env import pack_environment
from triton_parity.deploy.python_backend.ensembles import ensemble
from triton_parity.deploy.python_backend.handlers import call_handler, handler
from triton_parity.deploy.python_backend.python_models import python_function, python_model
from triton_parity.deploy.pytriton.adapter import Package, PyTritonAdapter, TensorType
from triton_parity.deploy.pytriton.bind_config import DynamicBatcher, ModelConfig, Tensor
from triton_parity.deploy.sagemaker.archives import package
from triton_parity.deploy.sagemaker.batch_job import run_job
from triton_parity.deploy.sagemaker.codec import decode, encode
from triton_parity.deploy.sagemaker.endpoints import AsyncEndpoint, RealtimeEndpoint

__all__ = [
    "AsyncEndpoint",
    "DynamicBatcher",
    "InferenceService",
    "ModelConfig",
    "Package",
    "PyTritonAdapter",
    "QueuePolicy",
    "RealtimeEndpoint",
    "Tensor",
    "TensorType",
    "TimeoutAction",
    "call_handler",
    "decode",
    "encode",
    "ensemble",
    "handler",
    "kserve",
    "pack_environment",
    "package",
    "python_function",
    "python_model",
    "run_job",
]
