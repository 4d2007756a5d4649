"""Embeddings, recurrent layers and attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedet.compiler import check_parity
from tests.compiler.support import ROWS, Lambda, check_function, check_layer, few


@few(5)
@given(st.sampled_from([7, 300]), st.sampled_from([None, 0, 3]), st.booleans())
def test_embedding(rows, padding, optimize):
    torch.manual_seed(0)
    example = torch.randint(0, 7, (ROWS, 4)), torch.randn(ROWS, 4, 3)
    model = nn.Embedding(rows, 3, padding_idx=padding)
    check_parity(model, nn.MSELoss(), example, optimize=optimize)


@few(6)
@given(
    st.sampled_from(["mean", "sum", "max"]),
    st.sampled_from([None, 2]),
    st.booleans(),
    st.booleans(),
)
def test_embedding_bag(mode, padding, offsets, optimize):
    def forward(m, x, weights):
        weights = weights if mode == "sum" else None
        if not offsets:
            return m.bag(x, per_sample_weights=weights)
        return m.bag(
            x.flatten(),
            torch.arange(x.shape[0]) * 3,
            weights if weights is None else weights.flatten(),
        )

    torch.manual_seed(0)
    model = Lambda(forward, bag=nn.EmbeddingBag(6, 3, mode=mode, padding_idx=padding))
    x = torch.randint(0, 6, (ROWS, 4)), torch.rand(ROWS, 4)
    check_parity(model, nn.MSELoss(), (x, torch.randn(ROWS, 3)), optimize=optimize)


@few(10)
@given(
    st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    st.integers(1, 2),
    st.integers(1, 4),
    st.fixed_dictionaries({key: st.booleans() for key in ("bias", "batch_first", "bidirectional")}),
    st.booleans(),
)
def test_recurrent(kind, layers, steps, options, optimize):
    def forward(m, x):
        if options["batch_first"]:
            output, last = m.rnn(x)
        else:
            output, last = m.rnn(x.transpose(0, 1))
            output = output.transpose(0, 1)
        last = last[0] * last[1] if kind is nn.LSTM else last
        return torch.cat([output.flatten(1), last.transpose(0, 1).flatten(1)], 1)

    rnn = kind(3, 4, layers, dropout=0.3 * (layers - 1), **options)
    check_layer(Lambda(forward, rnn=rnn), (steps, 3), optimize=optimize)


@pytest.mark.parametrize(
    "rnn",
    [nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True), nn.RNN(3, 4, 2, bias=False)],
    ids=["LSTM", "RNN"],
)
def test_a_full_batch_multiplies_the_input_with_the_state(rnn):
    """Only the second layer's input needs a gradient."""
    torch.manual_seed(0)
    model = Lambda(lambda m, x: m.rnn(x.transpose(0, 1))[0].mean(0)[:, :2], rnn=rnn)
    check_parity(model, nn.MSELoss(), (torch.randn(32, 3, 3), torch.randn(32, 2)))


def test_cells_and_a_learned_first_state():
    def forward(m, x):
        first = m.first.expand(1, x.shape[0], 4).contiguous()
        hidden = m.lstm(x, (first[..., :2], first))[0][:, -1]
        return m.gru_cell(hidden, m.lstm_cell(hidden)[0])

    lstm, first = nn.LSTM(3, 4, batch_first=True, proj_size=2), nn.Parameter(torch.ones(4))
    cells = {"lstm_cell": nn.LSTMCell(2, 3), "gru_cell": nn.GRUCell(2, 3)}
    check_layer(Lambda(forward, lstm=lstm, first=first, **cells), (3, 3))


@few(5)
@given(st.sampled_from([1, 2]), st.sampled_from([0.0, 0.2]), st.booleans(), st.booleans())
def test_multihead_attention(heads, dropout, weights, optimize):
    def forward(m, x):
        x, mask = x.transpose(0, 1), torch.ones(3, 3, dtype=torch.bool).triu(1)
        return m.attention(x, x, x, attn_mask=mask, need_weights=weights)[0].transpose(0, 1)

    layer = Lambda(forward, attention=nn.MultiheadAttention(4, heads, dropout))
    check_layer(layer, (3, 4), optimize=optimize)


@few(4)
@given(st.booleans(), st.booleans(), st.sampled_from(["relu", "gelu"]), st.booleans())
def test_transformer_encoder_with_masks(causal, norm_first, activation, optimize):
    def forward(m, x, padding):
        return m.encoder(x, mask=m.mask if causal else None, src_key_padding_mask=padding)

    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(
        4, 2, 8, 0.1, activation, batch_first=True, norm_first=norm_first
    )
    encoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
    model = Lambda(forward, encoder=encoder, mask=torch.ones(3, 3, dtype=torch.bool).triu(1))
    x = torch.randn(ROWS, 3, 4), torch.arange(3) >= torch.randint(1, 4, (ROWS, 1))
    check_parity(model, nn.MSELoss(), (x, torch.randn(ROWS, 3, 4)), optimize=optimize)


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"attn_mask": torch.ones(3, 3, dtype=torch.bool).tril(-1)}],
    ids=["causal", "a row that sees nothing"],
)
def test_scaled_dot_product_attention(options):
    check_function(lambda x: F.scaled_dot_product_attention(x, x, x, **options), (2, 3, 4))
