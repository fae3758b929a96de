"""Importing Torch-TensorRT as a user id that the password database does not know.

That is most user ids inside a container. The library looks the user's name up while it is
imported, only to name a temporary folder, and fails if there is none.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock


@contextmanager
def named_user() -> Iterator[None]:
    """Within the block, a user id that has no account gets a name made of its number."""
    if sys.platform == "win32":
        yield
        return
    import pwd

    look_up = pwd.getpwuid

    def with_default(uid: int) -> pwd.struct_passwd:
        try:
            return look_up(uid)
        except KeyError:
            home = os.environ.get("HOME", "/")
            return pwd.struct_passwd((f"uid{uid}", "x", uid, os.getgid(), "", home, ""))

    with mock.patch.object(pwd, "getpwuid", with_default):
        yield
