"""A progress bar on standard error."""

import sys
import time
from typing import Any


def on_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


class ProgressBar:
    """Shows a count of items and a token rate. With `percent` it shows a percentage, and disappears when closed."""

    def __init__(self, label: str, total: int | None, done: int = 0, percent: bool = False) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn(label, markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn() if percent else progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[rate]}"),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=percent,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(label, total=total, completed=done, rate="")
        self._started = time.monotonic()
        self._tokens = 0
        self._bar.start()

    def advance(self, amount: int = 1, tokens: int = 0) -> None:
        self._tokens += tokens
        rate = self._tokens / max(time.monotonic() - self._started, 1e-9)
        fields: dict[str, Any] = {"rate": f"{rate:,.0f} tokens/s"} if self._tokens else {}
        self._bar.update(self._task, advance=amount, **fields)

    def close(self) -> None:
        self._bar.stop()
