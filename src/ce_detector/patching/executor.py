"""Where a view runs its heavy work: in the calling thread, or in a `WorkerProcess`."""

import threading
from collections.abc import Callable
from typing import Any, Protocol


class Executor(Protocol):
    def __call__[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        cancellation: threading.Event | None = None,
    ) -> T:
        """Return `function(*arguments)`. May raise `CancelledError` once `cancellation` is set."""


def run_inline[T](
    function: Callable[..., T], *arguments: Any, cancellation: threading.Event | None = None
) -> T:
    """Run `function` in the calling thread, where `cancellation` cannot interrupt it."""
    return function(*arguments)
