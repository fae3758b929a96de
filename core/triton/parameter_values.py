"""Reading a config's `parameters` as NVIDIA's backends read them."""

import re
from collections.abc import Collection, Iterator

from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def flag(config: Config, key: str, default: bool) -> bool:
    return _BOOLEANS.get(configs.parameters(config).get(key, "").lower(), default)


def integer(config: Config, key: str) -> int | None:
    """Return a parameter as C++'s stoi reads it: leading digits, within 32 bits. Else None."""
    match = re.match(r"\s*[+-]?[0-9]{1,30}", configs.parameters(config).get(key, ""))
    return int(match[0]) if match and -(2**31) <= int(match[0]) < 2**31 else None


def problems(
    config: Config, rule: str, booleans: Collection[str], integers: Collection[str]
) -> Iterator[Finding]:
    """Yield an error under `rule` for each of these parameters that has a value of another type."""
    for key, value in configs.parameters(config).items():
        if key in booleans and value.lower() not in _BOOLEANS:
            cause = f"parameter {key} is '{value}', which is not a boolean"
            yield error(rule, cause, "Write true or false.")
        elif key in integers and integer(config, key) is None:
            cause = f"parameter {key} is '{value}', which is not an integer"
            yield error(rule, cause, "Write a whole number.")
