"""Tables, JSON, progress bars and files."""

import json
import math
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table


def console(*, stderr: bool = False) -> Console:
    """Return a console that ignores markup in users' text. It wraps lines only on a terminal, so grep finds them."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 1000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_table(columns: Collection[str], rows: Iterable[Sequence[Any]]) -> None:
    headings = [Column(name, overflow="fold") for name in columns]
    table = Table(*headings, box=box.SIMPLE_HEAD if columns else None, show_header=bool(columns), pad_edge=False)
    for row in rows:
        table.add_row(*(f"{cell:.7g}" if isinstance(cell, float) else str(cell) for cell in row))
    console().print(table)


def print_json(data: Any) -> None:
    print(json.dumps(_strict(data), indent=2))


def _strict(data: Any) -> Any:
    """Convert data to strict JSON, which has no infinity or NaN, so those become strings."""
    if isinstance(data, dict):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(value) for value in data]
    if hasattr(data, "tolist"):
        return _strict(data.tolist())
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def progress_bar(*, auto_refresh: bool = True) -> Progress:
    errors = console(stderr=True)
    return Progress(console=errors, auto_refresh=auto_refresh, transient=True, disable=not errors.is_terminal)


def write_file(path: Path, content: bytes) -> None:
    """Write a file atomically: the content goes to a temporary file beside it, which then replaces it."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
