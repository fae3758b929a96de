"""The ports on which a process listens, from Linux's /proc."""

from contextlib import suppress
from pathlib import Path

_LISTEN = "0A"  # The state of a listening socket in /proc/net/tcp.


def ports_of(pid: int) -> set[int]:
    """Return the process's listening ports. Connecting to a port could reach another process."""
    process = Path("/proc", str(pid))
    open_files = set()
    ports: set[int] = set()
    with suppress(OSError):  # The process may end meanwhile.
        for descriptor in (process / "fd").iterdir():
            with suppress(OSError):
                open_files.add(str(descriptor.readlink()))
        if not any(each.startswith("socket:") for each in open_files):
            return ports  # The kernel takes several milliseconds to list a table.
        # gRPC listens on an IPv6 socket even for an IPv4 address.
        for table in ("tcp", "tcp6"):
            for row in (process / "net" / table).read_text().splitlines()[1:]:
                fields = row.split()
                address, state, inode = fields[1], fields[3], fields[9]
                if state == _LISTEN and f"socket:[{inode}]" in open_files:
                    ports.add(int(address.rpartition(":")[2], 16))
    return ports
