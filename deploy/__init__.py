"""Carrying a validated model on: PyTriton, Python-backend models, MMS handlers and SageMaker."""

from triton_parity.core.serving import QueuePolicy, TimeoutAction
from triton_parity.deploy.archives import package
from triton_parity.deploy.codec import decode, encode
from triton_parity.deploy.endpoints import AsyncEndpoint, RealtimeEndpoint
from triton_parity.deploy.ensembles import ensemble
from triton_parity.deploy.handlers import call_handler, handler
from triton_parity.deploy.jobs import run_job
from triton_parity.deploy.packing import pack_environment
from triton_parity.deploy.python_models import python_function, python_model
from triton_parity.deploy.pytriton_adapter import Package, PyTritonAdapter, TensorType
from triton_parity.deploy.pytriton_config import DynamicBatcher, ModelConfig, Tensor

__all__ = [
    "AsyncEndpoint",
    "DynamicBatcher",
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
    "pack_environment",
    "package",
    "python_function",
    "python_model",
    "run_job",
]
