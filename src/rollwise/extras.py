"""How to install an optional part."""

import shlex
import sys


def install_advice(extra: str) -> str:
    """rollwise is on no index, so it must be this Python's pip, which reads the extra from the installed copy."""
    return f'Run: {shlex.quote(sys.executable)} -m pip install "rollwise[{extra}]"'
