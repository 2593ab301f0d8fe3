"""Client of the subprocess (`relay_process.py`) that relays Gazebo topics over pipes."""

import json
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ce_sim.gazebo.install import CondaGazebo

_RELAY_SCRIPT_PATH = Path(__file__).with_name("relay_process.py")


class GazeboRelay:
    def __init__(
        self, gazebo: CondaGazebo, topics: Mapping[str, str], environment: Mapping[str, str]
    ) -> None:
        """`topics` maps each topic name to its type name in gz.msgs."""
        command = [
            "python",
            "-I",
            str(_RELAY_SCRIPT_PATH),
            *(":".join(item) for item in topics.items()),
        ]
        self._process = subprocess.Popen(
            gazebo.wrap_command(command),
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any], bytes]]:
        """Yield (topic, fields, image bytes) for each message, until the subprocess exits."""
        stream = self._process.stdout
        assert stream
        while (line := stream.readline()).endswith(b"\n"):
            topic, fields, size = json.loads(line)
            if len(data := stream.read(size)) == size:
                yield topic, fields, data

    def publish(self, topic: str, fields: dict[str, Any]) -> None:
        assert self._process.stdin
        self._process.stdin.write(json.dumps([topic, fields]).encode() + b"\n")
        self._process.stdin.flush()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
