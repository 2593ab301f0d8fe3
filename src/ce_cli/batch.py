"""Error and signal handling for commands that process many images."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import typer

from ce_cli.output import print_status
from ce_core.errors import DecodeErrorTracker, InputError, format_error

ErrorCallback = Callable[[InputError], None]


@contextmanager
def collect_input_errors() -> Iterator[ErrorCallback]:
    """Yields a callback that prints each distinct error once. Any error sets exit status 1."""
    reported_messages: set[str] = set()

    def report_error(error: InputError) -> None:
        if (text := format_error(error)) not in reported_messages:
            reported_messages.add(text)
            print_status(f"error: {text}")

    def record_log_message(record: logging.LogRecord) -> bool:
        reported_messages.add(record.getMessage())
        return True

    # The training loop has no error callback; it logs the images that it skips.
    training_logger = logging.getLogger(DecodeErrorTracker.__module__)
    training_logger.addFilter(record_log_message)
    try:
        yield report_error
    finally:
        training_logger.removeFilter(record_log_message)
    if reported_messages:
        raise typer.Exit(1)


@contextmanager
def ignore_repeated_interrupts() -> Iterator[None]:
    """Only the first SIGINT or SIGTERM raises `KeyboardInterrupt`, so that its handler can save
    the finished results. Wrappers such as `timeout` deliver one signal twice."""
    signal_numbers = signal.SIGINT, signal.SIGTERM

    def raise_interrupt(*_: object) -> None:
        for signal_number in signal_numbers:
            signal.signal(signal_number, lambda *_: None)
        raise KeyboardInterrupt

    with ExitStack() as stack:
        for signal_number in signal_numbers:
            previous_handler = signal.signal(signal_number, raise_interrupt)
            stack.callback(signal.signal, signal_number, previous_handler)
        yield
