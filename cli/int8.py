"""`convert int8`."""

import typer


def register(app: typer.Typer) -> None:
    pass
