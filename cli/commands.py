"""Helpers that declare commands, so that several commands can share a group of options."""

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
    """Register a command like `app.command`, expanding each dataclass parameter into options."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        groups: dict[str, Any] = {}
        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(function).parameters.values():
            if dataclasses.is_dataclass(parameter.annotation):
                groups[parameter.name] = parameter.annotation
            else:
                parameters.append(parameter)
        for flags in groups.values():
            parameters += inspect.signature(flags).parameters.values()
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*parameters, _DEBUG)]

        @functools.wraps(function)
        def call(**values: Any) -> None:
            del values["debug"]  # main.run reads --debug from the raw arguments.
            for key, flags in groups.items():
                fields = dataclasses.fields(flags)
                values[key] = flags(**{field.name: values.pop(field.name) for field in fields})
            function(**values)

        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name)(call)
        return function

    return register
