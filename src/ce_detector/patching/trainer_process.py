"""A worker process for patch jobs, so that they never hold the GIL against the frame thread.

It keeps the node's scheduling priority. At a lower one it would starve whenever frames fill the
processor, and an unprivileged process cannot raise its priority again.
"""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, cast

import cv2
from threadpoolctl import threadpool_limits

from ce_detector.patching.job import PatchJob

_CANCELLATION_POLL_SECONDS = 0.1


class WorkerProcess:
    """An `Executor` that runs functions sequentially, in a process that starts on first use.

    The examples of a `PatchJob` argument are moved: the caller's list is cleared.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._job_lock = threading.Lock()  # one job at a time, so that a kill ends no other job
        self._process: tuple[ProcessPoolExecutor, Future[int]] | None = None
        self._is_stopped = False

    def start(self) -> ProcessPoolExecutor:
        with self._lock:
            if self._is_stopped:
                raise ChildProcessError("the trainer has been stopped")
            if self._process is None:
                context = multiprocessing.get_context("spawn")  # DDS does not survive a fork
                pool = ProcessPoolExecutor(1, context, initializer=_initialize_process)
                self._process = pool, pool.submit(os.getpid)
            return self._process[0]

    def __call__[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        cancellation: threading.Event | None = None,
    ) -> T:
        """Once `cancellation` is set, kills the process and raises `CancelledError`."""
        # The pool would pickle all frames in one call, and hold the GIL against the frame thread.
        # Pickling to a file writes each array separately, with the GIL released. The file is
        # anonymous, so a killed node leaves nothing on disk.
        try:
            with self._job_lock, tempfile.TemporaryFile() as stream:
                _SnapshotPickler(stream, protocol=5).dump((function, arguments))
                stream.flush()
                for argument in arguments:
                    if isinstance(argument, PatchJob):
                        # Otherwise frames that the cache evicts would stay allocated for minutes.
                        argument.examples.clear()
                with self._lock:
                    pool = self.start()
                    future = pool.submit(
                        _run_pickled_call, Path(f"/proc/{os.getpid()}/fd/{stream.fileno()}")
                    )
                while cancellation and not wait([future], _CANCELLATION_POLL_SECONDS).done:
                    if cancellation.is_set():
                        self.close()
                        raise CancelledError
                return cast(T, future.result())
        except BrokenProcessPool as error:
            with self._lock:
                if self._process and self._process[0] is pool:
                    self._process = None
            raise ChildProcessError("the trainer process ended") from error

    @contextmanager
    def suspend_jobs(self) -> Iterator[None]:
        """Ends the process and its job. Until the block ends, a new job fails at once."""
        self._is_stopped = True
        try:
            self.close()
            yield
        finally:
            self._is_stopped = False

    def close(self) -> None:
        """Kills the process and its job. A later job starts a new process."""
        with self._lock:
            process, self._process = self._process, None
        if process:
            pool, process_id = process
            with suppress(BrokenProcessPool):
                for child in multiprocessing.active_children():
                    if child.pid == process_id.result():
                        child.kill()
            pool.shutdown()


class _SnapshotPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle a copy of a dataclass's attributes: another thread may add a cached property."""
        if is_dataclass(value) and not isinstance(value, type):
            return object.__new__, (type(value),), vars(value).copy()
        return NotImplemented


def _run_pickled_call(path: Path) -> Any:
    with path.open("r+b") as stream:
        function, arguments = pickle.load(stream)
        stream.truncate(0)
    return function(*arguments)


def _initialize_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the node decides when this process ends
    threadpool_limits(1)
    cv2.setNumThreads(1)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Busy-waiting threads would slow the frames.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
