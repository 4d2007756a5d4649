"""A model with enough values to measure noise on, and clients whose updates a test chooses."""

import torch
from torch import nn

from fedet.wire import messages


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200), nn.Linear(200, 3))


def pushing(pushes):
    """A mod by which each node adds its push, or 0, to every value that it was sent."""

    def mod(message, context, call_next):
        reply = call_next(message, context)
        if message.metadata.message_type == "train":
            push, sent = pushes.get(context.node_id, 0), messages.read_arrays(message.content)
            arrays = messages.read_arrays(reply.content)
            messages.write_arrays(
                reply.content, {n: sent.get(n, 0 * a) + push for n, a in arrays.items()}
            )
        return reply

    return mod
