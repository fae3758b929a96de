"""A workaround for importing Torch-TensorRT under a user id that is not in /etc/passwd.

Such ids are common in containers. On import, the library looks up the user's name to name a
temporary folder, and fails if the user has none.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock


@contextmanager
def named_user() -> Iterator[None]:
    """Patch `pwd.getpwuid` within the block, so that an unknown user id is named `uid<N>`."""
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
