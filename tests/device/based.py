"""Programs that have a base, and nodes that note which pieces of it they are sent."""

import functools

import pytest

import fedet
from fedet.simulation.grid import LocalGrid
from fedet.wire import messages
from tests.compiler import language
from tests.fleet import IN_ORDER

PIECE = 2**15
TEXTS = [tuple(t.numpy() for t in language.tokens(4, 8, seed)) for seed in (1, 2)]


@functools.cache
def program(rank=2, rows=2, vocabulary=language.VOCABULARY):
    model = language.Model(rank, blocks=1, vocabulary=vocabulary)
    example = language.tokens(rows, 8, vocabulary=vocabulary)
    return fedet.export(model, language.next_token, example, quantize="int8")


def starts(first=0):
    """Where each piece begins, from the byte `first`."""
    return [first, *range(first - first % PIECE + PIECE, program().base.size, PIECE)]


def expected(program, count=2, **options):
    """The result of clients that had the program from the start."""
    options = {"rounds": 1, "config": IN_ORDER, "progress": False, "workers": 0} | options
    return fedet.simulate(program, TEXTS[:count], **options).state_dict


class Nodes:
    """Node N has the folder `root/N`. `before_piece(node, start)` may answer in its place."""

    def __init__(self, root, before_piece=lambda node, start: None):
        self.root, self.before_piece = root, before_piece
        self.pieces, self.programs = {0: [], 1: []}, []

    def __call__(self, message, context):
        node = context.node_id
        if "fedet-base.v1" in message.content:
            start = message.content["config"]["fedet-base-start"]
            if reason := self.before_piece(node, start):
                return messages.error_reply(message, reason)
            self.pieces[node].append(start)
        self.programs += [node] * ("fedet-program.v1" in message.content)
        if self.root is not None:
            context.node_config["fedet-device"] = str(self.root / str(node))
        app = fedet.client_app(lambda _: fedet.ExecuTorchClient(None, TEXTS[node], TEXTS[node]))
        return app(message, context)

    def run(self, program, count=1, **options):
        server = fedet.server_app(program, **{"rounds": 1, "config": IN_ORDER} | options)
        return server.start(LocalGrid.serving(self, count)).finish()

    def failure(self, program, **options):
        """Why a run trained nothing."""
        with pytest.raises(fedet.FedetError, match="Nothing was trained") as caught:
            self.run(program, **options)
        return str(caught.value)
