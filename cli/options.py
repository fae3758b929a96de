"""The options that several commands share, and what they mean to the Python API."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from triton_parity.convert import QueuePolicy, ServingOptions, TimeoutAction
from triton_parity.core import InputError, Preprocessing, shape_syntax
from triton_parity.core.errors import suggest
from triton_parity.core.repository import store
from triton_parity.serve import Endpoint
from triton_parity.validate import DataOptions, Location

DEFAULT_REPO = Path(store.DEFAULT)
Repo = Annotated[Path, Option("--repo", envvar="TRITON_PARITY_REPO", help="The model repository.")]
Name = Annotated[str, Option("--name", help="The name to publish under.")]
Parent = Annotated[str, Option("--from", metavar="MODEL", help="The model to make it from.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the result as JSON.")]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Write a plot as PNG.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would happen, and change nothing.")]
Trust = Annotated[
    bool, Option("--trust-pickle", help="Allow weights whose unpickling can run code.")
]
DataPath = Annotated[
    str | None,
    Option(
        "--data",
        metavar="DATA",
        help="An image, a folder, a CSV, .npy, .npz, CIFAR-10 batches, or 'cifar10'.",
    ),
]
Labels = Annotated[
    str | None,
    Option("--labels", metavar="FILE", help="Class names: text, CSV or JSON, or 'cifar10'."),
]
KeepFp32 = Annotated[
    list[str] | None,
    Option(
        "--keep-fp32", metavar="MODULE", help="Keep a module, and all in it, in FP32. Repeatable."
    ),
]
EditedConfig = Annotated[
    Literal["refuse", "keep", "replace"],
    Option("--edited-config", help="What to do with a config.pbtxt that a person wrote or edited."),
]


def refuse_empty(arguments: Sequence[str]) -> None:
    """Raise InputError for an empty value, which is what an unset shell variable leaves.

    It would otherwise mean the current folder, or that the option was not given.
    """
    hint = "If it comes from a variable, check that the variable is set."
    before = ""
    for word in arguments:
        if re.fullmatch(r"--[\w-]+=\s*", word):
            raise InputError(f"The value of {word.partition('=')[0]} is empty.", hint)
        # The root module's name is empty.
        if not word.strip() and before != "--keep-fp32":
            where = f" after {before}" if before else ""
            raise InputError(f"The argument{where} is empty.", hint)
        before = word


def pairs(items: Sequence[str] | None, option: str, between: str = "=") -> dict[str, str]:
    found = {}
    for item in items or ():
        key, mark, value = item.partition(between)
        if not mark or not key.strip():
            raise InputError(f"{option} takes NAME{between}VALUE.")
        found[key.strip()] = value.strip()
    return found


def sizes(text: str | None, option: str) -> tuple[int, ...] | None:
    return None if text is None else shape_syntax.parse_sizes(text, option)


@dataclass(frozen=True)
class PixelFlags:
    mean: Annotated[
        str | None, Option(metavar="A,B,C", help="Subtracted from pixels in 0..1, or 'none'.")
    ] = None
    std: Annotated[str | None, Option(metavar="A,B,C", help="Divides them after that.")] = None
    resize: Annotated[
        str | None, Option(metavar="SIZE", help="The shorter side, or height,width.")
    ] = None
    crop: Annotated[
        str | None, Option(metavar="SIZE", help="The centre crop. Default: the model's size.")
    ] = None
    interpolation: Annotated[
        str | None, Option(help="bilinear, bicubic, nearest, lanczos, box or hamming.")
    ] = None

    def preprocessing(self) -> Preprocessing:
        mean, std = (text and text.strip().lower() for text in (self.mean, self.std))
        if "none" in (mean, std):
            mean, std = (
                ("0" if mean in ("none", None) else mean),
                ("1" if std in ("none", None) else std),
            )
        return Preprocessing(
            None if mean is None else shape_syntax.parse_numbers(mean, "--mean"),
            None if std is None else shape_syntax.parse_numbers(std, "--std"),
            sizes(self.resize, "--resize"),
            sizes(self.crop, "--crop"),
            self.interpolation and self.interpolation.lower(),
        )


@dataclass(frozen=True)
class DataFlags(PixelFlags):
    data: DataPath = None
    limit: Annotated[
        int | None, Option(metavar="N", help="Use N samples, spread over a folder's classes.")
    ] = None
    labels: Labels = None
    preprocessed: Annotated[bool, Option("--preprocessed", help="Send arrays as they are.")] = False

    def options(self) -> DataOptions:
        return DataOptions(self.limit, self.preprocessing(), self.labels, self.preprocessed)


@dataclass(frozen=True)
class ServerFlags:
    url: Annotated[
        str | None,
        Option(help="The server, over HTTP or gRPC. Default: TRITON_URL, or localhost:8000."),
    ] = None
    header: Annotated[
        list[str] | None,
        Option(metavar="'NAME: VALUE'", help="Sent with each request. Repeatable."),
    ] = None
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The longest that one request may take.")
    ] = 60
    wait: Annotated[
        float, Option(metavar="SECONDS", help="The longest to wait for a model to load.")
    ] = 60
    ca_cert: Annotated[
        Path | None, Option(help="The authority that signed the server's certificate.")
    ] = None
    client_cert: Annotated[Path | None, Option(help="A certificate for mutual TLS.")] = None
    client_key: Annotated[Path | None, Option(help="Its key.")] = None

    def endpoint(self) -> Endpoint:
        headers = pairs(self.header, "--header", ":")
        return Endpoint(
            self.url,
            headers,
            self.timeout,
            self.wait,
            self.ca_cert,
            self.client_cert,
            self.client_key,
        )


@dataclass(frozen=True)
class PlaceFlags(ServerFlags):
    start_server: Annotated[
        bool, Option("--start-server", help="Run the embedded server for this command.")
    ] = False
    local: Annotated[bool, Option("--local", help="Run the files in process, with no server.")] = (
        False
    )
    repo: Repo = DEFAULT_REPO

    def location(self) -> Location:
        if self.local + self.start_server + bool(self.url) > 1:
            raise InputError("--url, --start-server and --local exclude each other.", "Give one.")
        mode: Any = "local" if self.local else "start-server" if self.start_server else "server"
        return Location(self.repo, mode, self.endpoint())


@dataclass(frozen=True)
class ServingFlags:
    instances: Annotated[
        int | None, Option(metavar="N", help="Copies of the model on each device.")
    ] = None
    device: Annotated[Literal["auto", "cpu", "gpu"] | None, Option(help="Where they run.")] = None
    gpus: Annotated[str | None, Option(metavar="0,1", help="Which GPUs.")] = None
    dynamic_batching: Annotated[
        bool | None, Option(help="Merge requests. Default: on, if batched.")
    ] = None
    queue_delay_us: Annotated[
        int | None, Option(metavar="N", help="Microseconds to wait for a fuller batch.")
    ] = None
    preferred_batch_sizes: Annotated[
        str | None, Option(metavar="4,8", help="Batches to send at once.")
    ] = None
    preserve_ordering: Annotated[
        bool | None, Option(help="Reply in the order of the requests.")
    ] = None
    priority_levels: Annotated[
        int | None, Option(metavar="N", help="Priorities, from 1 (first) to N.")
    ] = None
    default_priority: Annotated[
        int | None, Option(metavar="N", help="For requests with none. Default: the last.")
    ] = None
    queue_policy: Annotated[
        list[str] | None,
        Option(
            metavar="POLICY",
            help="[level=1,]max-size=16,timeout-us=5000,action=reject|delay,override=true. "
            "Repeatable.",
        ),
    ] = None
    warmup: Annotated[bool | None, Option(help="Run the smallest and largest batch at load.")] = (
        None
    )
    response_cache: Annotated[
        bool | None, Option(help="Answer repeated requests from a cache.")
    ] = None
    serve_versions: Annotated[
        int | None, Option(metavar="N", help="Keep the N newest versions loaded.")
    ] = None
    parameter: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A libtorch parameter; KEY= removes it. Repeatable."),
    ] = None

    def options(self) -> ServingOptions:
        gpus = None if self.gpus is None else shape_syntax.parse_numbers(self.gpus, "--gpus")
        if gpus and not all(each >= 0 and each.is_integer() for each in gpus):
            raise InputError(f"--gpus takes the GPUs' numbers, not '{self.gpus}'.")
        return ServingOptions(
            self.instances,
            self.device,
            tuple(map(int, gpus)) if gpus else None,
            self.dynamic_batching,
            self.queue_delay_us,
            ()
            if self.preferred_batch_sizes == "none"
            else sizes(self.preferred_batch_sizes, "--preferred-batch-sizes"),
            self.preserve_ordering,
            self.priority_levels,
            self.default_priority,
            dict(map(_queue_policy, self.queue_policy or ())),
            self.warmup,
            self.response_cache,
            self.serve_versions,
            pairs(self.parameter, "--parameter"),
        )


@dataclass(frozen=True)
class PublishFlags(ServingFlags):
    edited_config: EditedConfig = "refuse"
    repo: Repo = DEFAULT_REPO

    def arguments(self) -> dict[str, Any]:
        return {"serving": self.options(), "edited_config": self.edited_config, "repo": self.repo}


def _queue_policy(text: str) -> tuple[int, QueuePolicy]:
    fields = {
        "level": "0",
        "max-size": "0",
        "timeout-us": "0",
        "action": "reject",
        "override": "false",
    }
    given = pairs(text.lower().split(","), "--queue-policy")
    for key in given.keys() - fields.keys():
        raise InputError(f"--queue-policy has no field '{key}'.", suggest(key, fields))
    fields |= given
    try:
        return int(fields["level"]), QueuePolicy(
            TimeoutAction(fields["action"].upper()),
            int(fields["timeout-us"]),
            {"true": True, "false": False}[fields["override"]],
            int(fields["max-size"]),
        )
    except (ValueError, KeyError):
        hint = "Write, for example: level=1,max-size=16,timeout-us=5000,action=delay,override=true"
        raise InputError(f"Cannot read --queue-policy '{text}'.", hint) from None
