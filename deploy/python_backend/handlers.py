"""An MMS handler or a SageMaker toolkit script, unchanged, as a Triton Python model."""

import ast
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triton_parity.convert import publishing
from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import store as repository
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import python_env, releases
from triton_parity.deploy.python_backend import conda_env, generate
from triton_parity.deploy.python_backend.generate import Generated
from triton_parity.validate import runners
from triton_parity.validate.runners import Location, Model

log = logging.getLogger(__name__)

INPUTS = (TensorSpec("request_body", "BYTES", (1,)), TensorSpec("request_headers", "BYTES", (1,)))
OUTPUTS = (
    TensorSpec("response_body", "BYTES", (1,)),
    TensorSpec("content_type", "BYTES", (1,)),
    TensorSpec("status", "INT32", (1,)),
)
MAX_FILES = 20_000
_ENVIRONMENT = "environment.tar.gz"


@dataclass(frozen=True)
class HandlerReply:
    body: bytes
    content_type: str
    status: int


def handler(
    script: files.StrPath,
    *,
    name: str = "handler",
    model_dir: files.StrPath | None = None,
    requirements: files.StrPath | None = None,
    environment: files.StrPath | None = None,
    python: str | None = None,
    decode: bool = False,
    repo: files.StrPath = repository.DEFAULT,
) -> Generated:
    """Publish `script` (`file.py`, or `file.py:function` for MMS) with the rest of its folder.

    `model_dir` is what the handler knows as such: by default the script's folder, or the one above
    a `code` folder. `requirements` are packed for `python`, by default the newest Triton image's.
    `environment` is one that is packed already.
    """
    file, _, function = os.fspath(script).partition(".py:")
    path = files.require_file(f"{file}.py" if function else file, "handler").resolve()
    root = Path(model_dir).resolve() if model_dir else path.parents[path.parent.name == "code"]
    store, python = Repository(repo), python or releases.Release(releases.DEFAULT).python
    generate.check_name(store, name)
    toolkit = _is_toolkit(path, function)
    if requirements and environment:
        raise InputError("--requirements and --environment exclude each other.")
    if not root.is_dir():
        raise InputError(f"The model folder {root} does not exist.")
    content = _contents(root, "user", store)
    if not path.is_relative_to(root):
        content |= _contents(path.parent, "user/code", store)
    inner = path.relative_to(root).as_posix() if path.is_relative_to(root) else f"code/{path.name}"
    content[f"user/{inner}"] = path
    if not (requirements or environment) and path.with_name("requirements.txt").exists():
        log.warning("requirements.txt is not installed by Triton. Pack it with --requirements.")
    code = generate.render(
        "handler",
        max_batch_size=0,
        inputs=generate.declared(INPUTS),
        outputs=generate.declared(OUTPUTS),
        file=inner,
        function=function or "handle",
        decode=decode,
        toolkit=toolkit,
    )
    with publishing.workspace() as work:
        if requirements:
            environment = conda_env.pack_environment(
                requirements, work / _ENVIRONMENT, python=python
            )
        config = None
        if environment:
            content[_ENVIRONMENT] = files.require_file(environment, "packed environment")
            python_env.check(content[_ENVIRONMENT], python)
            config = configs.new(backend="python")
            packed = f"{python_env.MODEL_FOLDER}/{{version}}/{_ENVIRONMENT}"
            config.parameters[python_env.KEY].string_value = packed
        return generate.publish(store, name, code, content, config)


def _is_toolkit(path: Path, function: str) -> bool:
    """Read and not imported, since its dependencies may be in the packed environment alone."""
    try:
        tree = ast.parse(files.read_bytes(path, "handler", 16 * files.MIB), str(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}.") from None
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name for alias in node.names}
        elif isinstance(node, ast.Assign):
            names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    if "model_fn" in names and not function:
        if "transform_fn" in names and names & {"input_fn", "predict_fn", "output_fn"}:
            raise InputError(
                f"{path} has transform_fn beside input_fn, predict_fn or output_fn.",
                "Keep one way.",
            )
        return True
    one_class = sum(isinstance(node, ast.ClassDef) for node in tree.body) == 1
    if (function or "handle") not in names and (function or not one_class):
        raise InputError(
            f"{path} has no entry point.",
            f"It needs {function or 'handle'}(data, context), exactly one class with handle(), "
            "or model_fn().",
        )
    return False


def _contents(root: Path, prefix: str, store: Repository) -> dict[str, Path]:
    found = {}
    for folder, children, names in os.walk(root, followlinks=True):
        children[:] = [
            child
            for child in sorted(children)
            if child[0] != "." and child != "__pycache__"
            if Path(folder, child).resolve() != store.path.resolve()
            and not Path(folder, child, "pyvenv.cfg").exists()
        ]
        for file in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            found[f"{prefix}/{file.relative_to(root).as_posix()}"] = file
        if len(found) > MAX_FILES:
            raise InputError(
                f"{root} holds more than {MAX_FILES:,} files.",
                "Name a smaller one with --model-dir.",
            )
    log.info("Copying %d file(s) of %s.", len(found), root)
    return found


def call_handler(
    model: Model,
    body: bytes,
    *,
    content_type: str = "application/octet-stream",
    accept: str | None = None,
    headers: Mapping[str, str] | None = None,
    location: Location | None = None,
) -> HandlerReply:
    """Send what the handler's old clients sent, and get what they got."""
    sent = {
        "Content-Type": content_type,
        **({"Accept": accept} if accept else {}),
        **(headers or {}),
    }
    with runners.open_models([model], location or Location()) as (runner,):
        if {spec.name for spec in runner.signature.inputs} != {spec.name for spec in INPUTS}:
            raise InputError(
                f"{runner.identity} is no wrapped handler.", "Make one with: deploy handler FILE"
            )
        values = zip(INPUTS, (body, json.dumps(sent).encode()), strict=True)
        answer = runner.run({spec.name: np.array([value], object) for spec, value in values})
    reply, kind, status = (answer[spec.name].item() for spec in OUTPUTS)
    return HandlerReply(reply, kind.decode(), status)
