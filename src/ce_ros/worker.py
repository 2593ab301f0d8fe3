"""A worker thread for slow processing, so that executor callbacks only enqueue items."""

import threading
import traceback
from collections import deque
from collections.abc import Callable


class Worker[T]:
    """Processes items in order. When `queue_size` items are waiting, the oldest is dropped."""

    def __init__(
        self,
        process_item: Callable[[T], None],
        on_failure: Callable[[str], None],
        queue_size: int = 1,
    ) -> None:
        self._process_item, self._on_failure = process_item, on_failure
        self._queue: deque[T] = deque(maxlen=queue_size)
        self._condition = threading.Condition()
        self._is_closed = False
        self.dropped_count = 0
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._thread.start()

    def submit_item(self, item: T) -> None:
        with self._condition:
            self.dropped_count += len(self._queue) == self._queue.maxlen
            self._queue.append(item)
            self._condition.notify()

    def close(self) -> None:
        """Wait for the current item to finish, and discard the queued ones."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _process_queue(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                item = self._queue.popleft()
            try:
                self._process_item(item)
            # otherwise the thread would exit while the node still appears healthy
            except Exception:
                self._on_failure(traceback.format_exc())
