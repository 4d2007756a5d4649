"""The benchmark's models. Each builder gives ``(model, loss, make_batch)``."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


def classifier(model, shape, classes=10):
    def batch(rows):
        return torch.randn(rows, *shape), torch.randint(0, classes, (rows,))

    return model, F.cross_entropy, batch


def _dense(*sizes):
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return [nn.Flatten(), *layers[:-1]]


def _block(inputs, outputs, padding):
    return [nn.Conv2d(inputs, outputs, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]


def _conv_norm(inputs, outputs, kernel, stride=1, padding=0, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def mlp():
    return classifier(nn.Sequential(*_dense(784, 200, 200, 10)), (1, 28, 28))


def lenet():
    layers = *_block(1, 6, 0), *_block(6, 16, 0), *_dense(256, 120, 84, 10)
    return classifier(nn.Sequential(*layers), (1, 28, 28))


def cnn():
    layers = *_block(1, 32, 2), *_block(32, 64, 2), *_dense(3136, 512, 10)
    return classifier(nn.Sequential(*layers), (1, 28, 28))


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(28, 64), nn.Linear(64, 10)
        self.position = nn.Parameter(0.02 * torch.randn(28, 64))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(2))
        )

    def forward(self, x):
        return self.head(self.blocks(self.embed(x[:, 0]) + self.position).mean(1))


def transformer():
    """Two blocks of width 64 with 4 heads, over an image's 28 rows."""
    return classifier(_Transformer(), (1, 28, 28))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = (
            _conv_norm(inputs, outputs, 3, stride, 1),
            _conv_norm(outputs, outputs, 3, 1, 1),
        )
        self.body = nn.Sequential(*first, nn.ReLU(), *second)
        self.skip = nn.Sequential(*(_conv_norm(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet8(side=32):
    """Three residual stages of 16, 32 and 64 channels."""
    stages = _Residual(16, 16, 1), _Residual(16, 32, 2), _Residual(32, 64, 2)
    stem = *_conv_norm(3, 16, 3, 1, 1), nn.ReLU()
    model = nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), *_dense(64, 10))
    return classifier(model, (3, side, side))


def keywords():
    """Four depthwise-separable blocks of 64 channels on 49 x 10 audio features."""
    layers = [*_conv_norm(1, 64, (10, 4), 2, (5, 1)), nn.ReLU()]
    for _ in range(4):
        layers += [*_conv_norm(64, 64, 3, 1, 1, groups=64), nn.ReLU()]
        layers += [*_conv_norm(64, 64, 1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_dense(64, 12))
    return classifier(model, (1, 49, 10), 12)


def sensor():
    """Three 1-D convolutions over 128 samples of 9 channels."""
    layers = []
    for inputs, outputs in ((9, 32), (32, 64), (64, 64)):
        layers += [nn.Conv1d(inputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2)]
    return classifier(nn.Sequential(*layers, *_dense(1024, 100, 6)), (9, 128), 6)


class _Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(80, 8), nn.Linear(256, 80)
        self.lstm = nn.LSTM(8, 256, 2, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.embed(x))[0][:, -1])


def lstm():
    """Two layers of 256 units that predict the character after 80 others."""

    def batch(rows):
        return torch.randint(0, 80, (rows, 80)), torch.randint(0, 80, (rows,))

    return _Characters(), F.cross_entropy, batch


def lora():
    """The LoRA example's model on 32 tokens, without dropout so that gradients compare."""
    from examples.minilm_lora import build_model, loss

    def batch(rows):
        tokens = torch.randint(1000, 20000, (rows, 32))
        mask = (torch.arange(32) < torch.randint(8, 33, (rows, 1))).long()
        return {"input_ids": tokens, "attention_mask": mask}, torch.randint(0, 2, (rows,))

    model = build_model()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model, loss, batch


MODELS = {
    f.__name__: f for f in (mlp, lenet, cnn, transformer, resnet8, keywords, sensor, lstm, lora)
}


class _Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(200_000, 24, sparse=True), nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.items(x).mean(1))


def recommender():
    """A table of 200,000 x 24, read at a user's last 20 items. Time it with `--momentum 0`."""

    def batch(rows):
        return torch.randint(0, 200_000, (rows, 20)), torch.randint(0, 10, (rows,))

    return _Recommender(), F.cross_entropy, batch


OTHERS = {"recommender": recommender}
"""Models that are timed only on request, and are no part of the mean."""
