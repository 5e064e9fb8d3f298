"""Importing httpx without its command-line client."""

import importlib
import sys

_COMMAND = "httpx._main"


def load_httpx() -> None:
    """Import httpx, and leave `httpx.main` to be imported if anyone asks for it.

    That command loads click, rich and pygments wherever they are installed, which takes longer
    than the rest of httpx.
    """
    if "httpx" in sys.modules:
        return
    sys.modules[_COMMAND] = None  # type: ignore[assignment]  # httpx copes with the ImportError
    try:
        import httpx
    finally:
        sys.modules.pop(_COMMAND, None)
    if (stand_in := vars(httpx).pop("main", None)) is None:
        return

    def find(name: str) -> object:
        if name != "main":
            raise AttributeError(f"module 'httpx' has no attribute {name!r}")
        try:
            return importlib.import_module(_COMMAND).main
        except ImportError:
            return stand_in  # which says what to install

    vars(httpx)["__getattr__"] = find
