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
from triton_parity.core.repository.store import DEFAULT, Repository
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
    """The body, Content-Type and HTTP status that a handler answered with."""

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
    repo: files.StrPath = DEFAULT,
) -> Generated:
    """Publish an unchanged MMS handler or SageMaker toolkit script as a Python model.

    Args:
        script: `file.py`, or `file.py:function` to name an MMS handler's entry point.
        name: The model's name.
        model_dir: The folder to copy with it. By default the script's, or the one above `code`.
        requirements: A requirements file to pack into an environment.
        environment: An environment that is already packed.
        python: The server's version of Python. By default that of the newest Triton image.
        decode: Whether an MMS handler gets JSON and text decoded, instead of bytes.
        repo: The model repository.
    """
    file, _, function = os.fspath(script).partition(".py:")
    path = files.require_file(f"{file}.py" if function else file, "handler").resolve()
    default_root = path.parent.parent if path.parent.name == "code" else path.parent
    root = Path(model_dir).resolve() if model_dir else default_root
    store, python = Repository(repo), python or releases.Release(releases.DEFAULT).python
    generate.check_name(store, name)
    toolkit = _is_toolkit(path, function)
    if requirements and environment:
        raise InputError("--requirements and --environment exclude each other.")
    if not root.is_dir():
        raise InputError(f"The model folder {root} does not exist.")
    content = _files_to_copy(root, "user", store)
    if path.is_relative_to(root):
        script_in_model = path.relative_to(root).as_posix()
    else:
        script_in_model = f"code/{path.name}"
        content |= _files_to_copy(path.parent, "user/code", store)
    content[f"user/{script_in_model}"] = path
    if not (requirements or environment) and path.with_name("requirements.txt").exists():
        log.warning("requirements.txt is not installed by Triton. Pack it with --requirements.")
    code = generate.render(
        "handler",
        max_batch_size=0,
        inputs=generate.declarations(INPUTS),
        outputs=generate.declarations(OUTPUTS),
        file=script_in_model,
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
    """Return True for a toolkit script and False for an MMS handler. Raise for anything else."""
    # Do not import the script: its dependencies may exist only in the packed environment.
    try:
        tree = ast.parse(files.read_bytes(path, "handler", 16 * files.MIB), str(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}.") from None
    names = _top_level_names(tree)
    if "model_fn" in names and not function:
        if "transform_fn" in names and names & {"input_fn", "predict_fn", "output_fn"}:
            raise InputError(
                f"{path} has transform_fn beside input_fn, predict_fn or output_fn.",
                "Keep either transform_fn or the others.",
            )
        return True
    one_class = sum(isinstance(node, ast.ClassDef) for node in tree.body) == 1
    has_entry_point = function in names if function else ("handle" in names or one_class)
    if not has_entry_point:
        raise InputError(
            f"{path} has no entry point.",
            f"It needs {function or 'handle'}(data, context), exactly one class with handle(), "
            "or model_fn().",
        )
    return False


def _top_level_names(tree: ast.Module) -> set[str]:
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name for alias in node.names}
        elif isinstance(node, ast.Assign):
            names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    return names


def _files_to_copy(root: Path, prefix: str, store: Repository) -> dict[str, Path]:
    """Return the files under `root`, without hidden ones, environments and the repository."""
    content = {}
    for folder, children, names in os.walk(root, followlinks=True):
        children[:] = [
            child
            for child in sorted(children)
            if child[0] != "." and child != "__pycache__"
            if Path(folder, child).resolve() != store.path.resolve()
            and not Path(folder, child, "pyvenv.cfg").exists()
        ]
        for file in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            content[f"{prefix}/{file.relative_to(root).as_posix()}"] = file
        if len(content) > MAX_FILES:
            raise InputError(
                f"{root} holds more than {MAX_FILES:,} files.",
                "Name a smaller one with --model-dir.",
            )
    log.info("Copying %d file(s) of %s.", len(content), root)
    return content


def call_handler(
    model: Model,
    body: bytes,
    *,
    content_type: str = "application/octet-stream",
    accept: str | None = None,
    headers: Mapping[str, str] | None = None,
    location: Location | None = None,
) -> HandlerReply:
    """Send a request to a model that `handler` published, and return the handler's reply.

    Args:
        model: The model's name, or a Runner.
        body: The request's body.
        content_type: The Content-Type header.
        accept: The Accept header.
        headers: Other headers.
        location: Where the model runs. By default on the server at TRITON_URL or localhost:8000.
    """
    all_headers = {"Content-Type": content_type}
    if accept:
        all_headers["Accept"] = accept
    all_headers.update(headers or {})
    with runners.open_models([model], location or Location()) as (runner,):
        if {spec.name for spec in runner.signature.inputs} != {spec.name for spec in INPUTS}:
            raise InputError(f"{runner.identity} is not a handler.", "Run: deploy handler FILE")
        values = zip(INPUTS, (body, json.dumps(all_headers).encode()), strict=True)
        answer = runner.run({spec.name: np.array([value], object) for spec, value in values})
    reply, reply_type, status = (answer[spec.name].item() for spec in OUTPUTS)
    return HandlerReply(reply, reply_type.decode(), status)
