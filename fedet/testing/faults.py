"""The ways in which a test can make a client fail."""

from dataclasses import dataclass

import numpy as np
from flwr.app import Context, Message

from fedet.client.mods import CallNext
from fedet.wire import messages
from fedet.wire.protocol import Reply
from fedet.wire.tensors import as_float

FAULTS = ("offline", "drop", "crash", "late", "nan", "wrong-shape", "no-data")


@dataclass(frozen=True)
class FaultMod:
    """The Flower mod for a fault that happens inside the client."""

    fault: str

    def __call__(self, message: Message, context: Context, call_next: CallNext) -> Message:
        if self.fault == "crash":
            raise RuntimeError("The test made this client crash.")
        if self.fault == "no-data":
            request = messages.read_request(message)
            content = messages.write_reply(Reply(arrays=request.arrays, count=0), request)
            return Message(content, reply_to=message)
        reply = call_next(message, context)
        if reply.has_content():
            tensors = messages.read_arrays(reply.content)
            name, array = next(iter(tensors.items()))
            if self.fault == "nan":
                tensors[name] = as_float(array).copy()
                tensors[name].flat[0] = np.nan
            else:
                tensors[name] = np.append(array, 0)
            messages.write_arrays(reply.content, tensors)
        return reply
