"""Making, checking and publishing artifacts, and looking after a repository."""

from triton_parity.convert.capture.pipeline import trace
from triton_parity.convert.freezing import freeze
from triton_parity.convert.inspection import inspect
from triton_parity.convert.lifecycle import configure, list_versions, promote, prune, rollback
from triton_parity.convert.tensorrt.compile import trt, trt_dry_run
from triton_parity.convert.tensorrt.job import EngineOptions
from triton_parity.convert.variants import fp16, stale_variants
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton.serving_options import QueuePolicy, ServingOptions, TimeoutAction

__all__ = [
    "Artifact",
    "EngineOptions",
    "QueuePolicy",
    "ServingOptions",
    "TimeoutAction",
    "configure",
    "fp16",
    "freeze",
    "inspect",
    "list_versions",
    "promote",
    "prune",
    "rollback",
    "stale_variants",
    "trace",
    "trt",
    "trt_dry_run",
]
