"""Checks that the user may open a driver's device files, and says how to get permission."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator, Sequence

from ..privacy import public_text
from .finding import Finding, problem
from .machine import Machine

_GROUP_ACCESS = stat.S_IRGRP | stat.S_IWGRP


def check_access(machine: Machine, check: str, device_files: Sequence[str]) -> Iterator[Finding]:
    closed = [name for name in device_files if machine.has(name) and not machine.can_use(name)]
    if not closed:
        return
    cause = f"You may not read and write {' and '.join(closed)}."
    modes = [machine.path(name).stat() for name in closed]
    groups = list(dict.fromkeys(mode.st_gid for mode in modes))
    if any(mode.st_mode & _GROUP_ACCESS != _GROUP_ACCESS for mode in modes):
        yield problem(
            check,
            f"{cause} No group has access either. Give them to a group and join it, then log out and in "
            "again. A udev rule would keep that across restarts.",
            f"sudo chgrp video {' '.join(closed)}",
            f"sudo chmod g+rw {' '.join(closed)}",
            'sudo usermod -aG video "$USER"',
        )
    elif machine.is_container:
        # By number: a group's name means something else, or nothing, inside the image.
        options = " ".join(f"--group-add {group}" for group in groups)
        yield problem(check, f"{cause} Start the container in the owning group.", f"docker run {options} ...")
    else:
        names = ",".join(_group_name(machine, group) for group in groups)
        yield problem(
            check,
            f"{cause} Join the owning group, then log out and in again.",
            f'sudo usermod -aG {names} "$USER"',
        )


def _group_name(machine: Machine, group: int) -> str:
    """`usermod` takes a number as well, which gives nothing away if the group's name is private."""
    found = re.search(rf"^([\w.-]+):[^:]*:{group}:", machine.read("/etc/group"), re.MULTILINE)
    return found[1] if found and public_text(found[1]) == found[1] else str(group)
