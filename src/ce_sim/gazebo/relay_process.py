"""Relays Gazebo topics over standard input and output.

This script runs in Gazebo's Python, the only one that has the bindings, so it imports nothing from
this package.

Each argument is TOPIC:TYPE, such as /clock:Clock. The script publishes Twist topics and subscribes
to all others. Each message is one line of JSON, followed by the pixel bytes if it is an image.
"""

import importlib
import json
import os
import sys
import threading
from functools import partial
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict
from gz.transport14 import Node, SubscribeOptions

_CLOCK_RATE_HZ = 50  # rate limit; Gazebo publishes the clock at every physics step


def main() -> None:
    output_stream, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def forward_message(topic: str, message_type: Any, serialised: bytes, _info: object) -> None:
        message, data = message_type.FromString(serialised), b""
        if message_type.__name__ == "Image":
            data, message.data = message.data, b""
        fields = MessageToDict(message, always_print_fields_with_no_presence=True)
        with lock:
            output_stream.writelines([json.dumps([topic, fields, len(data)]).encode(), b"\n", data])
            output_stream.flush()

    node, publishers = Node(), {}
    for topic, type_name in (argument.split(":") for argument in sys.argv[1:]):
        message_type = getattr(
            importlib.import_module(f"gz.msgs11.{type_name.lower()}_pb2"), type_name
        )
        if type_name == "Twist":
            publishers[topic] = node.advertise(topic, message_type), message_type
            continue
        options = SubscribeOptions()
        if type_name == "Clock":
            options.msgs_per_sec = _CLOCK_RATE_HZ
        node.subscribe_raw(
            topic,
            partial(forward_message, topic, message_type),
            message_type.DESCRIPTOR.full_name,
            options,
        )
    for line in sys.stdin:
        topic, fields = json.loads(line)
        publisher, message_type = publishers[topic]
        publisher.publish(ParseDict(fields, message_type()))
    os._exit(0)  # On a normal exit, the bindings deadlock if a callback is waiting for the GIL.


if __name__ == "__main__":
    main()
