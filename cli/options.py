"""Options that several commands share, and their conversion to the Python API's types."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
Name = Annotated[str, Option("--name", help="The name to publish the new model under.")]
Parent = Annotated[str, Option("--from", metavar="MODEL", help="The model to convert.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the result as JSON.")]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Write a plot as PNG.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would happen, and change nothing.")]
Trust = Annotated[
    bool, Option("--trust-pickle", help="Load pickled weights even if they can run code.")
]
DataPath = Annotated[
    str | None,
    Option(
        "--data",
        metavar="DATA",
        help="Samples: images, clips, texts or a table (.txt, CSV, TSV, JSON Lines, Parquet), "
        ".npy, .npz, CIFAR-10 files or 'cifar10'.",
    ),
]
Labels = Annotated[
    str | None,
    Option("--labels", metavar="FILE", help="Class names: a text, CSV or JSON file, or 'cifar10'."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="HEADING",
        help="A column of --data to read: a text, a clip's path or a number. Repeatable.",
    ),
]
LabelColumn = Annotated[
    str | None, Option(metavar="HEADING", help="The column of --data with the labels, or 'none'.")
]
MultiLabel = Annotated[
    bool, Option("--multi-label", help="Give each class's logit a sigmoid, in place of a softmax.")
]
KeepFp32 = Annotated[
    list[str] | None,
    Option(metavar="MODULE", help="Keep this module and its submodules in FP32. Repeatable."),
]
EditedConfig = Annotated[
    Literal["refuse", "keep", "replace"],
    Option(help="If config.pbtxt was edited by hand: stop, keep the edits, or overwrite them."),
]


def refuse_empty(arguments: Sequence[str]) -> None:
    """Raise InputError for an empty value, which is what an unset shell variable leaves.

    An empty value would otherwise mean the current folder, or that the option was not given.
    """
    hint = "If it comes from a variable, check that the variable is set."
    previous = ""
    for word in arguments:
        if re.fullmatch(r"--[\w-]+=\s*", word):
            raise InputError(f"The value of {word.partition('=')[0]} is empty.", hint)
        # `--keep-fp32 ''` is valid, because the root module's name is empty.
        if not word.strip() and previous != "--keep-fp32":
            where = f" after {previous}" if previous else ""
            raise InputError(f"The argument{where} is empty.", hint)
        previous = word


def parse_pairs(items: Sequence[str] | None, option: str, separator: str = "=") -> dict[str, str]:
    """Parse the NAME=VALUE items of a repeatable option."""
    pairs = {}
    for item in items or ():
        key, has_separator, value = item.partition(separator)
        if not has_separator or not key.strip():
            raise InputError(f"{option} takes NAME{separator}VALUE.")
        pairs[key.strip()] = value.strip()
    return pairs


def parse_sizes(text: str | None, option: str) -> tuple[int, ...] | None:
    return None if text is None else shape_syntax.parse_sizes(text, option)


def _parse_numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    return None if text is None else shape_syntax.parse_numbers(text, option)


@dataclass(frozen=True)
class ImageFlags:
    mean: Annotated[
        str | None, Option(metavar="A,B,C", help="Channel means of pixels in 0..1, or 'none'.")
    ] = None
    std: Annotated[str | None, Option(metavar="A,B,C", help="Channel standard deviations.")] = None
    resize: Annotated[
        str | None, Option(metavar="SIZE", help="Resize images: shorter side, or height,width.")
    ] = None
    crop: Annotated[
        str | None,
        Option(metavar="SIZE", help="Centre crop size. Default: the model's input size."),
    ] = None
    interpolation: Annotated[
        str | None,
        Option(help="For resizing: bilinear, bicubic, nearest, lanczos, box or hamming."),
    ] = None

    def preprocessing(self) -> Preprocessing:
        mean, std = (text and text.strip().lower() for text in (self.mean, self.std))
        if "none" in (mean, std):  # No normalisation: subtract 0 and divide by 1.
            mean = "0" if mean in ("none", None) else mean
            std = "1" if std in ("none", None) else std
        return Preprocessing(
            mean=_parse_numbers(mean, "--mean"),
            std=_parse_numbers(std, "--std"),
            resize=parse_sizes(self.resize, "--resize"),
            crop=parse_sizes(self.crop, "--crop"),
            interpolation=self.interpolation and self.interpolation.lower(),
        )


@dataclass(frozen=True)
class PreprocessingFlags(ImageFlags):
    sample_rate: Annotated[
        int | None,
        Option(metavar="HZ", help="The rate of a waveform model that has no feature extractor."),
    ] = None

    def preprocessing(self) -> Preprocessing:
        return replace(super().preprocessing(), sample_rate=self.sample_rate)


@dataclass(frozen=True)
class DataFlags(PreprocessingFlags):
    data: DataPath = None
    limit: Annotated[
        int | None, Option(metavar="N", help="Use only N samples, spread over a folder's classes.")
    ] = None
    labels: Labels = None
    preprocessed: Annotated[
        bool, Option("--preprocessed", help="Send arrays unchanged, even if they look like pixels.")
    ] = False
    column: Columns = None
    label_column: LabelColumn = None
    tokenizer: Annotated[
        str | None,
        Option(metavar="ID_OR_FOLDER", help="Read text with this tokenizer, not the model's own."),
    ] = None

    def options(self) -> DataOptions:
        return DataOptions(
            self.limit,
            self.preprocessing(),
            self.labels,
            self.preprocessed,
            tuple(self.column or ()),
            self.label_column,
            self.tokenizer,
        )


@dataclass(frozen=True)
class ServerFlags:
    url: Annotated[
        list[str] | None,
        Option(
            "--url",
            metavar="URL",
            help="Triton's HTTP or gRPC URL. Default: TRITON_URL or localhost:8000.",
        ),
    ] = None
    header: Annotated[
        list[str] | None, Option(metavar="'NAME: VALUE'", help="A request header. Repeatable.")
    ] = None
    timeout: Annotated[float, Option(metavar="SECONDS", help="Timeout for one request.")] = 60
    wait: Annotated[float, Option(metavar="SECONDS", help="Timeout for a model to load.")] = 60
    ca_cert: Annotated[Path | None, Option(help="CA certificate to verify the server with.")] = None
    client_cert: Annotated[Path | None, Option(help="Client certificate for mutual TLS.")] = None
    client_key: Annotated[Path | None, Option(help="Private key of --client-cert.")] = None

    def endpoint(self) -> Endpoint:
        if self.url and len(self.url) > 1:
            raise InputError("Only `compare` takes several servers.", "Give one, with --url.")
        return Endpoint(
            url=self.url[0] if self.url else None,
            headers=parse_pairs(self.header, "--header", ":"),
            timeout=self.timeout,
            wait=self.wait,
            ca_cert=self.ca_cert,
            client_cert=self.client_cert,
            client_key=self.client_key,
        )


@dataclass(frozen=True)
class LocationFlags(ServerFlags):
    start_server: Annotated[
        bool, Option("--start-server", help="Start a local Triton server just for this command.")
    ] = False
    local: Annotated[bool, Option("--local", help="Run models in process, with no server.")] = False
    repo: Repo = DEFAULT_REPO

    def location(self) -> Location:
        if [self.local, self.start_server, bool(self.url)].count(True) > 1:
            raise InputError("--url, --start-server and --local exclude each other.", "Give one.")
        if self.local:
            return Location(self.repo, "local", self.endpoint())
        if self.start_server:
            return Location(self.repo, "start-server", self.endpoint())
        return Location(self.repo, "server", self.endpoint())


@dataclass(frozen=True)
class ReplicaFlags(LocationFlags):
    url: Annotated[
        list[str] | None,
        Option(
            "--url",
            metavar="URL",
            help="Triton's HTTP or gRPC URL. Repeat it for each replica. "
            "Default: TRITON_URL or localhost:8000.",
        ),
    ] = None
    all_addresses: Annotated[
        bool,
        Option("--all-addresses", help="Take each address of a URL's host name as a replica."),
    ] = False

    def location(self) -> Location:
        urls = self.url or []
        first = LocationFlags.location(replace(self, url=urls[:1]))
        return replace(first, replicas=tuple(urls[1:]), all_addresses=self.all_addresses)


@dataclass(frozen=True)
class ServingFlags:
    instances: Annotated[int | None, Option(metavar="N", help="Model instances per device.")] = None
    device: Annotated[
        Literal["auto", "cpu", "gpu"] | None, Option(help="Where Triton runs the model.")
    ] = None
    gpus: Annotated[str | None, Option(metavar="0,1", help="The GPUs to run the model on.")] = None
    dynamic_batching: Annotated[
        bool | None, Option(help="Merge requests into batches. Default: on for a batched model.")
    ] = None
    queue_delay_us: Annotated[
        int | None, Option(metavar="N", help="Microseconds to wait for a fuller batch.")
    ] = None
    preferred_batch_sizes: Annotated[
        str | None, Option(metavar="4,8", help="Batch sizes to run without waiting, or 'none'.")
    ] = None
    preserve_ordering: Annotated[bool | None, Option(help="Reply in request order.")] = None
    priority_levels: Annotated[
        int | None, Option(metavar="N", help="Number of request priorities; 1 is the highest.")
    ] = None
    default_priority: Annotated[
        int | None, Option(metavar="N", help="Priority if a request sets none. Default: lowest.")
    ] = None
    queue_policy: Annotated[
        list[str] | None,
        Option(
            metavar="POLICY",
            help="Limits on the request queue, or on one priority level's. Repeatable. Form: "
            "[level=1,]max-size=16,timeout-us=5000,action=reject|delay,override=true",
        ),
    ] = None
    warmup: Annotated[
        bool | None, Option(help="Run the smallest and the largest batch when the model loads.")
    ] = None
    response_cache: Annotated[bool | None, Option(help="Cache replies to repeated inputs.")] = None
    serve_versions: Annotated[
        int | None, Option(metavar="N", help="Keep the N newest versions loaded.")
    ] = None
    parameter: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Set a backend parameter; KEY= removes it. Repeatable."),
    ] = None

    def options(self) -> ServingOptions:
        gpus = _parse_numbers(self.gpus, "--gpus")
        if gpus and not all(gpu >= 0 and gpu.is_integer() for gpu in gpus):
            raise InputError(f"--gpus takes GPU numbers such as 0,1, not '{self.gpus}'.")
        preferred_sizes: tuple[int, ...] | None = ()
        if self.preferred_batch_sizes != "none":
            preferred_sizes = parse_sizes(self.preferred_batch_sizes, "--preferred-batch-sizes")
        return ServingOptions(
            instances=self.instances,
            device=self.device,
            gpus=tuple(map(int, gpus)) if gpus else None,
            dynamic_batching=self.dynamic_batching,
            queue_delay_microseconds=self.queue_delay_us,
            preferred_batch_sizes=preferred_sizes,
            preserve_ordering=self.preserve_ordering,
            priority_levels=self.priority_levels,
            default_priority=self.default_priority,
            queue_policies=dict(map(_parse_queue_policy, self.queue_policy or ())),
            warmup=self.warmup,
            response_cache=self.response_cache,
            serve_versions=self.serve_versions,
            parameters=parse_pairs(self.parameter, "--parameter"),
        )


@dataclass(frozen=True)
class PublishFlags(ServingFlags):
    edited_config: EditedConfig = "refuse"
    repo: Repo = DEFAULT_REPO

    def arguments(self) -> dict[str, Any]:
        return {"serving": self.options(), "edited_config": self.edited_config, "repo": self.repo}


def _parse_queue_policy(text: str) -> tuple[int, QueuePolicy]:
    """Return the priority level, which is 0 for the default policy, and the policy."""
    known = ("level", "max-size", "timeout-us", "action", "override")
    fields = parse_pairs(text.lower().split(","), "--queue-policy")
    unknown = [key for key in fields if key not in known]
    if unknown:
        raise InputError(f"--queue-policy has no field '{unknown[0]}'.", suggest(unknown[0], known))
    try:
        return int(fields.get("level", 0)), QueuePolicy(
            timeout_action=TimeoutAction(fields.get("action", "reject").upper()),
            default_timeout_microseconds=int(fields.get("timeout-us", 0)),
            allow_timeout_override={"true": True, "false": False}[fields.get("override", "false")],
            max_queue_size=int(fields.get("max-size", 0)),
        )
    except (ValueError, KeyError):
        hint = "Write, for example: level=1,max-size=16,timeout-us=5000,action=delay,override=true"
        raise InputError(f"Cannot read --queue-policy '{text}'.", hint) from None
