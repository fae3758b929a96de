"""Declaring commands whose options come in groups that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

_DEBUG = inspect.Parameter(
    "debug",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--debug", help="Show tracebacks and more detail.")],
)


def group(help: str) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )


def command(
    app: typer.Typer, name: str | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """As `app.command`, where a dataclass argument stands for the options of its fields."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        groups: dict[str, Any] = {}
        flat: list[inspect.Parameter] = []
        for parameter in inspect.signature(function).parameters.values():
            if dataclasses.is_dataclass(parameter.annotation):
                groups[parameter.name] = parameter.annotation
            else:
                flat.append(parameter)
        for kind in groups.values():
            flat += inspect.signature(kind).parameters.values()
        flat = [each.replace(kind=each.KEYWORD_ONLY) for each in (*flat, _DEBUG)]

        @functools.wraps(function)
        def call(**given: Any) -> None:
            del given["debug"]  # The boundary in main.py reads it.
            for key, kind in groups.items():
                given[key] = kind(**{f.name: given.pop(f.name) for f in dataclasses.fields(kind)})
            function(**given)

        call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in flat}
        app.command(name)(call)
        return function

    return register
