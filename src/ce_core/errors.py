"""User-facing errors, which are printed as one line without a traceback."""

import logging


class InputError(Exception):
    """A file, message or setting is invalid. The one-line message names it and the cause."""


class DecodeErrorTracker:
    """Lets training skip images that fail to decode, until more than 25% of them have failed."""

    def __init__(self, image_count: int) -> None:
        self._image_count, self._error_messages = image_count, set[str]()

    def record_error(self, error: InputError) -> None:
        if str(error) not in self._error_messages:
            self._error_messages.add(str(error))
            logging.getLogger(__name__).warning("note: training without %s", error)
        if 4 * len(self._error_messages) > self._image_count:
            raise error


def format_error(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    return " ".join(text.splitlines())
