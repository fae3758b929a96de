from triton_parity.cli import commands

app = commands.group("x")


@commands.command(app)
def x() -> None:
    pass
