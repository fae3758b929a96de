"""Reading a model argument, `NAME[:VERSION][@local|@URL]`. A URL's password is never shown."""

import os
import re
from dataclasses import dataclass, field

from triton_parity.core.errors import InputError
from triton_parity.serve.clients.addresses import without_credentials
from triton_parity.serve.clients.served_model import split_served

LOCAL = "local"
_HINT = "Write NAME[:VERSION], and then @local or @URL if the model has a place of its own."
_PLACED = re.compile(r"\w[\w.+-]*(:[^@/\\]*)?@.*", re.DOTALL)


@dataclass(frozen=True)
class NamedModel:
    """`reference` is `NAME[:VERSION]`, and `place` is `local`, a URL, or None if none was given."""

    reference: str
    place: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.reference.partition(":")[0]

    @property
    def url(self) -> str | None:
        return None if self.place == LOCAL else self.place

    @property
    def shown_place(self) -> str | None:
        return self.place and without_credentials(self.place)

    def __str__(self) -> str:
        return f"{self.reference}@{self.shown_place}" if self.place else self.reference


def has_place(text: str) -> bool:
    """Return whether this is a model with a place. A file's path may contain '@' too."""
    return bool(_PLACED.fullmatch(text)) and not os.path.isfile(text)  # noqa: PTH113 (never raises)


def parse(text: str) -> NamedModel:
    """Raise InputError for a malformed name, without repeating what may be a password."""
    reference, at, place = text.partition("@")
    if "://" in reference or (at and not _PLACED.fullmatch(text)):
        raise InputError(
            f"'{without_credentials(text)}' does not begin with a model's name.", _HINT
        )
    split_served(reference)
    if not at:
        return NamedModel(reference)
    if not place.strip():
        raise InputError(f"'{reference}@' names no place.", _HINT)
    if "@" in re.sub(r"^(\w+://)?[^/?#]*", "", place):
        raise InputError(
            f"Cannot read the URL of '{reference}': it has an '@' after its host.",
            "In a password, write / as %2F, ? as %3F and # as %23.",
        )
    return NamedModel(reference, place)
