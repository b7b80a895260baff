"""The checks write their commands for a POSIX shell. This says the same in PowerShell, for Windows."""

from __future__ import annotations


def translate(command: str) -> str:
    verb, _, rest = command.partition(" ")
    if verb == "unset":
        names = ", ".join(f"Env:{name}" for name in rest.split())
        return f"Remove-Item {names} -ErrorAction Ignore"
    if verb == "export":
        name, _, value = rest.partition("=")
        return f'$env:{name} = "{value}"'
    if verb == "env":  # the search for a misspelt variable of ours
        return "Get-ChildItem Env:HF*"
    return command
