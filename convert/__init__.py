"""Making, checking and publishing artifacts, and maintaining a model repository."""

from triton_parity.convert.added_variant import add
from triton_parity.convert.aoti_variant import aoti
from triton_parity.convert.capture.pipeline import trace
from triton_parity.convert.ci.checking import check
from triton_parity.convert.ci.render import render_check
from triton_parity.convert.ci.report import CheckReport
from triton_parity.convert.ci.spec import ModelSpec, VariantSpec
from triton_parity.convert.config_editing import configure
from triton_parity.convert.fp16_variant import fp16
from triton_parity.convert.freezing import freeze
from triton_parity.convert.inspection import inspect
from triton_parity.convert.int8_variant import int8
from triton_parity.convert.onnx_variant import onnx
from triton_parity.convert.promotion import promote
from triton_parity.convert.rollback_and_prune import prune, rollback
from triton_parity.convert.tensorrt.compile import trt, trt_dry_run
from triton_parity.convert.tensorrt.job import EngineOptions
from triton_parity.convert.variants import stale_variants
from triton_parity.convert.version_listing import list_versions
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton.serving_options import QueuePolicy, ServingOptions, TimeoutAction

__all__ = [
    "Artifact",
    "CheckReport",
    "EngineOptions",
    "ModelSpec",
    "QueuePolicy",
    "ServingOptions",
    "TimeoutAction",
    "VariantSpec",
    "add",
    "aoti",
    "check",
    "configure",
    "fp16",
    "freeze",
    "inspect",
    "int8",
    "list_versions",
    "onnx",
    "promote",
    "prune",
    "render_check",
    "rollback",
    "stale_variants",
    "trace",
    "trt",
    "trt_dry_run",
]
