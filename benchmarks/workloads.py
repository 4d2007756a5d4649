"""What devices train, at their batch sizes. Each builder gives ``(model, loss, make_batch)``."""

from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models

from benchmarks.models import classifier, keywords, lstm


def _pooled(width, classes, pool=nn.AdaptiveAvgPool2d):
    return pool(1), nn.Flatten(), nn.Linear(width, classes)


def _unit(inputs, outputs, size=1, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class _Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def vision(build, side=96, **options):
    return classifier(build(num_classes=10, **options), (3, side, side))


def fine_tuned(build, trained=0, live_statistics=False):
    """All but the last ``trained`` blocks are frozen, with statistics as after pretraining."""
    model, loss, batch = vision(build)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([batch(16)], model)
    frozen = model.features[: len(model.features) - trained]
    frozen.requires_grad_(False).train(live_statistics)
    return model, loss, batch


def resnet18_head():
    model = models.resnet18().requires_grad_(False).eval()
    model.fc = nn.Linear(model.fc.in_features, 10)
    return classifier(model, (3, 128, 128))


def efficientnet_lite():
    unit = partial(_unit, activation=nn.ReLU6)
    layers = [unit(3, 32, 3, 2), unit(32, 32, 3, groups=32), _unit(32, 16, activation=nn.Identity)]
    widths, sizes, strides = (16, 24, 24, 40, 40, 80, 112), (3, 3, 5, 5, 3, 5), (2, 1, 2, 1, 2, 1)
    for (a, b), size, stride in zip(pairwise(widths), sizes, strides, strict=True):
        wide = unit(a, 6 * a), unit(6 * a, 6 * a, size, stride, 6 * a)
        layers.append(
            (_Skip if a == b else nn.Sequential)(*wide, _unit(6 * a, b, activation=nn.Identity))
        )
    return classifier(nn.Sequential(*layers, unit(112, 640), *_pooled(640, 10)), (3, 64, 64))


def vit():
    model = models.VisionTransformer(32, 4, 4, 4, 128, 512, num_classes=10)
    model.heads.head.reset_parameters()
    return classifier(model, (3, 32, 32))


class _Level(nn.Module):
    """One scale of a U-Net, with the coarser ones inside it."""

    def __init__(self, inputs, width, *coarser):
        super().__init__()
        self.down = nn.Sequential(_unit(inputs, width, 3), _unit(width, width, 3))
        if coarser:
            back = nn.ConvTranspose2d(coarser[0], width, 2, 2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), _Level(width, *coarser), back)
            self.up = nn.Sequential(_unit(2 * width, width, 3), _unit(width, width, 3))

    def forward(self, x):
        x = self.down(x)
        return self.up(torch.cat([self.inner(x), x], 1)) if hasattr(self, "up") else x


def unet():
    def batch(rows):
        return torch.randn(rows, 1, 96, 96), torch.randint(3, (rows, 96, 96))

    return nn.Sequential(_Level(1, 16, 32, 64), nn.Conv2d(16, 3, 1)), F.cross_entropy, batch


def ecg():
    layers = []
    for (a, b), size in zip(pairwise((12, 32, 64, 64, 128)), (15, 7, 7, 5), strict=True):
        layers += [nn.Conv1d(a, b, size, padding="same"), nn.BatchNorm1d(b)]
        layers += [nn.ReLU(), nn.MaxPool1d(2)]
    model = nn.Sequential(*layers, *_pooled(128, 5, nn.AdaptiveAvgPool1d))
    return classifier(model, (12, 1000), 5)


def small_cnn():
    layers = []
    for a, b in pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    head = nn.Flatten(), nn.Linear(4096, 64), nn.ReLU(), nn.Linear(64, 10)
    return classifier(nn.Sequential(*layers, *head), (3, 64, 64))


class _LastStep(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def gru():
    model = nn.Sequential(_LastStep(9, 64, 2, batch_first=True), nn.Linear(64, 6))
    return classifier(model, (64, 9), 6)


class _Decoder(nn.Module):
    def __init__(self, words, length, width):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, **options) for _ in range(4)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words, bias=False))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, x):
        hidden = self.words(x) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def gpt():
    def loss(scores, y):
        return F.cross_entropy(scores.flatten(0, 1), y.flatten())

    return _Decoder(4096, 128, 128), loss, lambda rows: tuple(torch.randint(4096, (2, rows, 128)))


def autoencoder():
    def batch(rows):
        return (images := torch.rand(rows, 1, 64, 64)), images.clone()

    steps = [*pairwise((1, 16, 32, 64))]
    convolutions = [nn.Conv2d(a, b, 4, 2, 1) for a, b in steps]
    convolutions += [nn.ConvTranspose2d(b, a, 4, 2, 1) for a, b in reversed(steps)]
    layers = [layer for conv in convolutions for layer in (conv, nn.ReLU())]
    return nn.Sequential(*layers[:-1], nn.Sigmoid()), F.mse_loss, batch


class _Table(nn.Module):
    sizes = 9, 16, 7, 15, 42, 120, 1000, 3000

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, 16) for size in self.sizes)
        self.scale, self.body = nn.BatchNorm1d(12), nn.Sequential()
        for a, b in pairwise((140, 200, 100)):
            self.body.extend([nn.Linear(a, b), nn.ReLU(), nn.BatchNorm1d(b)])
        self.body.append(nn.Linear(100, 2))

    def forward(self, codes, numbers):
        parts = [table(column) for table, column in zip(self.tables, codes.T, strict=True)]
        return self.body(torch.cat([*parts, self.scale(numbers)], 1))


def tabular():
    def batch(rows):
        codes = torch.stack([torch.randint(size, (rows,)) for size in _Table.sizes], 1)
        return {"codes": codes, "numbers": torch.randn(rows, 12)}, torch.randint(2, (rows,))

    return _Table(), F.cross_entropy, batch


class _Collaborative(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.deep = nn.ModuleList(nn.Embedding(size, 32) for size in sizes)
        self.flat = nn.ModuleList(nn.Embedding(size, 16) for size in sizes)
        self.tower = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU())
        self.head = nn.Linear(32, 1)

    def forward(self, pairs):
        deep, flat = (
            [table(pairs[:, i]) for i, table in enumerate(tables)]
            for tables in (self.deep, self.flat)
        )
        return self.head(torch.cat([self.tower(torch.cat(deep, 1)), flat[0] * flat[1]], 1))[:, 0]


def ncf():
    def batch(rows):
        pairs = torch.stack([torch.randint(6040, (rows,)), torch.randint(3706, (rows,))], 1)
        return pairs, torch.rand(rows).round()

    return _Collaborative(6040, 3706), F.binary_cross_entropy_with_logits, batch


def wake_words():
    """MobileNetV1 at a quarter of its width."""
    layers = [_unit(3, 8, 3, 2)]
    for a, b in pairwise((8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256)):
        layers += [_unit(a, a, 3, 2 if 8 < a < b else 1, a), _unit(a, b)]
    return classifier(nn.Sequential(*layers, *_pooled(256, 2)), (3, 96, 96), 2)


def tcn():
    """Residual blocks of dilated convolutions."""

    def half(dilation):
        return (
            nn.Conv1d(32, 32, 3, padding="same", dilation=dilation),
            nn.GroupNorm(4, 32),
            nn.ReLU(),
        )

    blocks = (_Skip(*half(2**i), *half(2**i)) for i in range(5))
    model = nn.Sequential(nn.Conv1d(6, 32, 1), *blocks, *_pooled(32, 6, nn.AdaptiveAvgPool1d))
    return classifier(model, (6, 512), 6)


def waveform():
    """One second of raw audio."""
    layers = []
    for (a, b), size, stride in zip(
        pairwise((1, 32, 32, 64, 64)), (80, 3, 3, 3), (16, 1, 1, 1), strict=True
    ):
        layers += [nn.Conv1d(a, b, size, stride), nn.BatchNorm1d(b), nn.ReLU(), nn.MaxPool1d(4)]
    return classifier(nn.Sequential(*layers, *_pooled(64, 10, nn.AdaptiveAvgPool1d)), (1, 16000))


def without_dropout(build):
    """So that the gradients of all tools can be compared."""
    model, *rest = build()
    for module in model.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
    return model, *rest


_V2, _V3 = models.mobilenet_v2, models.mobilenet_v3_small
TUNED = {
    "mobilenet_v2": (partial(vision, _V2), 8),
    "mobilenet_v2_b2": (partial(vision, _V2), 2),
    "mobilenet_v2_head": (partial(fine_tuned, _V2), 8),
    "mobilenet_v2_head_bn": (partial(fine_tuned, _V2, live_statistics=True), 8),
    "mobilenet_v3_last": (partial(fine_tuned, _V3, trained=2), 8),
    "resnet18_head": (resnet18_head, 4),
    "resnet18_gn": (partial(vision, models.resnet18, 32, norm_layer=partial(nn.GroupNorm, 2)), 20),
    "efficientnet_lite": (efficientnet_lite, 16),
    "vit": (vit, 16),
    "unet": (unet, 2),
    "ecg_b1": (ecg, 1),
    "ecg_b4": (ecg, 4),
    "small_cnn_b1": (small_cnn, 1),
    "small_cnn_b4": (small_cnn, 4),
    "gru": (gru, 8),
    "lstm_b4": (lstm, 4),
    "lstm_b10": (lstm, 10),
    "gpt": (gpt, 4),
    "autoencoder": (autoencoder, 16),
    "tabular": (tabular, 64),
    "ncf": (ncf, 256),
    "tcn": (tcn, 2),
}
HELD_OUT = {
    "mobilenet_v3": (partial(vision, _V3), 4),
    "efficientnet_b0": (partial(vision, models.efficientnet_b0, 64), 4),
    "shufflenet": (partial(vision, models.shufflenet_v2_x0_5), 4),
    "wake_words": (wake_words, 4),
    "keywords_b2": (keywords, 2),
    "squeezenet": (partial(vision, models.squeezenet1_1), 4),
    "waveform": (waveform, 4),
}
"""No rule or constant of the compiler was chosen by timing these."""
WORKLOADS = {
    name: partial(without_dropout, build) for name, (build, _) in (TUNED | HELD_OUT).items()
}
BATCHES = {name: rows for name, (_, rows) in (TUNED | HELD_OUT).items()}
