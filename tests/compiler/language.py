"""Tiny language models with adapters, in plain PyTorch, and the plain loop to train them."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH = 4500, 32


class Adapted(nn.Module):
    """A frozen matrix, stored either way round, beside a trainable low-rank one."""

    def __init__(self, inputs, outputs, rank, *, transposed=False):
        super().__init__()
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        generator = torch.Generator().manual_seed(inputs + outputs + transposed)
        self.weight = nn.Parameter(torch.randn(shape, generator=generator) / inputs**0.5, False)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs)
        self.transposed = transposed

    def forward(self, x):
        base = x @ self.weight if self.transposed else F.linear(x, self.weight)
        return base + self.up(self.down(x))


class Block(nn.Module):
    def __init__(self, rank, dropout):
        super().__init__()
        self.qkv = Adapted(WIDTH, 3 * WIDTH, rank, transposed=True)
        self.widen, self.narrow = Adapted(WIDTH, 4 * WIDTH, rank), Adapted(4 * WIDTH, WIDTH, rank)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(F.rms_norm(x, [WIDTH])).chunk(3, -1)
        x = x + self.dropout(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        return x + self.narrow(F.silu(self.widen(F.rms_norm(x, [WIDTH]))))


class Model(nn.Module):
    """Its head is its embedding."""

    def __init__(self, rank=2, blocks=2, dropout=0.0, vocabulary=VOCABULARY):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary, WIDTH).requires_grad_(False)
        self.embedding.weight *= 0.2
        self.blocks = nn.Sequential(*(Block(rank, dropout) for _ in range(blocks)))

    def forward(self, tokens):
        return F.linear(self.blocks(self.embedding(tokens)), self.embedding.weight)


def next_token(logits, y):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())


def tokens(rows, length, seed=0, vocabulary=VOCABULARY):
    x = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed))
    return x, x.clone()


def trained(model, loss, batches, lr):
    """The trainable weights of a copy of `model` after a step on each batch."""
    model = copy.deepcopy(model)
    own = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(own.values(), lr)
    for x, y in batches:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return {name: p.detach().numpy() for name, p in own.items()}


def cosine_of_changes(start, first, second):
    a, b = (np.concatenate([(s[n] - start[n]).ravel() for n in start]) for s in (first, second))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)
