"""The frameworks are optional."""

import importlib.util


def installed(extra: str, *packages: str) -> list[str]:
    """Those of `packages` that are installed. If none is, the error names the extra that brings one."""
    found = [package for package in packages if importlib.util.find_spec(package)]
    if not found:
        raise ModuleNotFoundError(
            f"This adapter needs {packages[0]}. In a clone of torchprobe, run: pip install '.[{extra}]'",
            name=packages[0],
        )
    return found
