"""Other spellings of the awkward constructs. Each block maps (N, C, H, W) to (N, C', H, W).

A block's `inner` layer can only shrink through its construct.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations


def conv(inputs, outputs, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


class Through(nn.Module):
    """`inner`, then `function(block, x)`, then `outer`. Keywords become attributes."""

    def __init__(self, channels, function, wide=24, narrow=None, **attributes):
        super().__init__()
        self.inner, self.outer = conv(channels, wide), conv(narrow or wide, channels)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.outer(self.function(self, torch.tanh(self.inner(x))))


def through(function, wide=24, narrow=None, **makers):
    """A block's constructor. Attributes that are functions are called for each instance."""

    def build(channels):
        made = {name: value() if callable(value) else value for name, value in makers.items()}
        return Through(channels, function, wide, narrow, **made)

    return build


def on_tokens(function, wide=24, narrow=None, **makers):
    """Like `through`, for a function of (N, tokens, C)."""

    def on_map(block, x):
        tokens = function(block, x.flatten(2).transpose(1, 2))
        return tokens.transpose(1, 2).unflatten(2, x.shape[2:])

    return through(on_map, wide, narrow, **makers)


def parameter(*shape):
    return lambda: nn.Parameter(torch.rand(shape) + 0.2)


def linear(inputs, outputs):
    return lambda: nn.Linear(inputs, outputs)


def product(first, second, *others):
    return math.prod(others, start=first * second.sigmoid())


def write_in_place(block, x):
    y = x.clone()
    y[:, : block.k] = block.part(x[:, : block.k])
    y[:, block.k :] *= 2
    return y.relu_()


def fill_zeros(block, x):
    n, c, h, w = x.shape
    y = x.new_zeros(n, 2 * c, h, w)
    y[:, :c], y[:, c:] = x, -x
    return F.relu(y)


def shuffle(block, x):
    n, _, h, w = x.size()
    return x.reshape(n, block.groups, -1, h, w).permute(0, 2, 1, 3, 4).reshape(n, -1, h, w)


def channels_first_norm(block, x):
    centred = x - x.mean(1, keepdim=True)
    return (
        centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt() * block.gain[:, None, None]
    )


def standardised_weights(block, x):
    variance, mean = torch.var_mean(block.weight, dim=(1, 2, 3), keepdim=True, unbiased=False)
    return F.conv2d(x, (block.weight - mean) / (variance + 1e-5).sqrt())


def blur(block, x):
    kernel = block.kernel.expand(x.shape[1], -1, -1, -1)
    return F.conv2d(x, kernel, padding=1, groups=x.size(1))


def separate_heads(block, x):
    n, t, _ = x.shape
    q, k, v = (
        layer(x).view(n, t, block.num_heads, block.head_dim).transpose(1, 2)
        for layer in (block.q, block.k, block.v)
    )
    weights = (q @ k.transpose(-1, -2) / math.sqrt(block.head_dim) + block.bias).softmax(-1)
    return (weights @ v).transpose(1, 2).reshape(n, t, block.num_heads * block.head_dim)


def inferred_heads(block, x):
    parts = block.qkv(x).chunk(3, -1)
    q, k, v = (part.unflatten(-1, (-1, block.head_dim)).transpose(1, 2) for part in parts)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def heads_in_the_batch(block, x):
    n, t, c = x.shape
    q, k, v = (
        part.reshape(n, t, block.num_heads, c // block.num_heads).transpose(1, 2).flatten(0, 1)
        for part in block.qkv(x).split(c, dim=2)
    )
    weights = (torch.bmm(q, k.mT) * (1.0 / math.sqrt(k.size(-1)))).softmax(-1)
    return torch.bmm(weights, v).view(n, block.num_heads, t, -1).transpose(1, 2).reshape(n, t, c)


def einsum_heads(block, x):
    qkv = block.qkv(x).reshape(*x.shape[:2], 3, block.num_heads, -1)
    q, k, v = qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    weights = torch.einsum("nqhd,nkhd->nhqk", q * block.scale, k).softmax(-1)
    return torch.einsum("nhqk,nkhd->nqhd", weights, v).flatten(2)


def one_head(block, x):
    return F.scaled_dot_product_attention(block.q(x), block.k(x), x)


def explicit_state(block, x):
    state = torch.zeros(2, x.size(0), block.hidden_size, device=x.device)
    outputs, last = block.rnn(x, state)
    return outputs + last[-1][:, None]


def unrolled(block, x):
    state, outputs = None, []
    for step in x[:, :3].unbind(1):
        state = block.cell(step, state)
        outputs.append(state[0])
    return x.mean(2, keepdim=True) * torch.stack(outputs).mean(0)[:, None]


def attention_layer(**options):
    return lambda: nn.MultiheadAttention(24, 4, batch_first=True, **options)


BLOCKS = {
    "split by attribute": through(
        lambda b, x: product(*x.split(b.half_width, 1)), 24, 12, half_width=12
    ),
    "split by shape": through(lambda b, x: product(*torch.split(x, x.size(1) // 3, dim=1)), 24, 8),
    "split unevenly": through(lambda b, x: torch.cat(x.split(b.sizes, 1)[::-1], 1), sizes=[8, 16]),
    "tensor_split": through(lambda b, x: torch.cat(x.tensor_split(3, 1)[::-1], 1)),
    "slice by shape": through(
        lambda b, x: torch.cat([x[:, x.shape[1] // 4 :], x[:, : x.shape[1] // 4].sin()], 1)
    ),
    "slice from the end": through(lambda b, x: torch.cat([x[:, -b.k :], x[:, : -b.k]], 1), k=6),
    "literal slice": through(lambda b, x: torch.cat([x[:, 4:], x[:, :4] * x[:, 1:2]], 1)),
    "strided slice": through(lambda b, x: x[:, 0::2] * x[:, 1::2], 24, 12),
    "narrow": through(lambda b, x: torch.cat([x.narrow(1, b.k, b.k), x], 1), 24, 32, k=8),
    "write in place": through(write_in_place, k=8, part=lambda: conv(8, 8)),
    "fill zeros": through(fill_zeros, 24, 48),
    "glu": through(lambda b, x: F.glu(x, 1), 24, 12),
    "stack": through(lambda b, x: torch.stack([x, x.sin()], 2).flatten(1, 2), 24, 48),
    "repeat": through(
        lambda b, x: x.repeat(1, 2, 1, 1) * x.repeat_interleave(2, 1).sum(1, True), 24, 48
    ),
    "pad by attribute": through(
        lambda b, x: F.pad(x, (0, 0, 0, 0, b.k, b.k)) + b.side(x),
        24,
        32,
        k=4,
        side=lambda: conv(24, 32),
    ),
    "shuffle by view": through(shuffle, groups=3),
    "sizes through int and len": through(
        lambda b, x: x.view(len(x), 2, int(x.shape[1] / 2), 4, 4).transpose(1, 2).flatten(1, 2)
    ),
    "a parameter's data": through(lambda b, x: x * b.gain.data, gain=parameter(24, 1, 1)),
    "unpooling": through(lambda b, x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "shuffle layer": through(lambda b, x: b.layer(x), layer=lambda: nn.ChannelShuffle(4)),
    "pixel shuffles": through(lambda b, x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(3), 2)),
    "unfold": through(lambda b, x: F.unfold(x, 3, padding=1).unflatten(2, x.shape[2:]), 24, 216),
    "squeeze and excite": through(
        lambda b, x: x * b.gate(x.mean((2, 3))).sigmoid().view(x.size(0), -1, 1, 1).expand_as(x),
        gate=linear(24, 24),
    ),
    "spatial attention": through(
        lambda b, x: x * b.gate(torch.cat([x.mean(1, True), x.max(1, True)[0]], 1)),
        gate=lambda: conv(2, 1, 3),
    ),
    "softmax": through(lambda b, x: x.softmax(1) + x.log_softmax(1)),
    "normalize": through(lambda b, x: F.normalize(x, dim=1) * x.shape[1] ** 0.5),
    "few groups": through(lambda b, x: b.layer(x), 24, 36, layer=lambda: conv(24, 36, 3, groups=2)),
    "many groups": through(lambda b, x: b.layer(x), layer=lambda: conv(24, 24, 3, groups=12)),
    "grouped transposed": through(
        lambda b, x: b.layer(x), layer=lambda: nn.ConvTranspose2d(24, 24, 3, padding=1, groups=2)
    ),
    "depthwise transposed": through(
        lambda b, x: b.layer(x), 24, 48, layer=lambda: nn.ConvTranspose2d(24, 48, 1, groups=24)
    ),
    "functional depthwise": through(blur, kernel=parameter(1, 1, 3, 3)),
    "1d": through(
        lambda b, x: b.layer(x.flatten(2)).view_as(x),
        layer=lambda: nn.Sequential(
            nn.Conv1d(24, 16, 3, groups=4), nn.BatchNorm1d(16), nn.ConvTranspose1d(16, 24, 3)
        ),
    ),
    "3d": through(
        lambda b, x: b.layer(x[:, :, None]).squeeze(2),
        layer=lambda: nn.Sequential(
            nn.ConvTranspose3d(24, 16, 2), nn.BatchNorm3d(16), nn.Conv3d(16, 24, 2, groups=2)
        ),
    ),
    "group norm of pairs": through(lambda b, x: b.norm(x), norm=lambda: nn.GroupNorm(12, 24)),
    "functional group norm": through(lambda b, x: F.group_norm(x, 3)),
    "one group": through(lambda b, x: b.norm(x), norm=lambda: nn.GroupNorm(1, 24)),
    "instance norm": through(lambda b, x: b.norm(x), norm=lambda: nn.InstanceNorm2d(24)),
    "tracked instance norm": through(
        lambda b, x: b.norm(x),
        norm=lambda: nn.InstanceNorm2d(24, affine=True, track_running_stats=True),
    ),
    "untracked batch norm": through(
        lambda b, x: b.norm(x), norm=lambda: nn.BatchNorm2d(24, track_running_stats=False)
    ),
    "layer norm of maps": through(lambda b, x: b.norm(x), norm=lambda: nn.LayerNorm([24, 4, 4])),
    "custom layer norm": through(channels_first_norm, gain=parameter(24)),
    "custom deviation": through(lambda b, x: x / (x.std(1, keepdim=True) + 0.1)),
    "rms norm": on_tokens(lambda b, x: b.norm(x), norm=lambda: nn.RMSNorm(24)),
    "functional layer norm": on_tokens(lambda b, x: F.layer_norm(x, x.shape[-1:])),
    "standardised weights": through(standardised_weights, 24, 16, weight=parameter(16, 24, 1, 1)),
    "weights through batch norm": through(
        lambda b, x: F.conv2d(
            x,
            F.batch_norm(b.weight.view(1, b.filters, -1), None, None, training=True).view_as(
                b.weight
            ),
        ),
        24,
        16,
        filters=16,
        weight=parameter(16, 24, 1, 1),
    ),
    "spectral norm": through(
        lambda b, x: b.layer(x), layer=lambda: parametrizations.spectral_norm(conv(24, 24, 3))
    ),
    "hooked spectral norm": through(
        lambda b, x: b.layer(x), layer=lambda: nn.utils.spectral_norm(conv(24, 24, 3))
    ),
    "weight norm by input": through(
        lambda b, x: b.layer(x), layer=lambda: parametrizations.weight_norm(conv(24, 24), dim=1)
    ),
    "bare matrices": on_tokens(
        lambda b, x: F.linear((x @ b.up).sin(), b.down),
        up=parameter(24, 16),
        down=parameter(24, 16),
    ),
    "tied weights": on_tokens(lambda b, x: b.layer(x).sin() @ b.layer.weight, layer=linear(24, 16)),
    "einsum layer": through(
        lambda b, x: torch.einsum("nchw,oc->nohw", x, b.weight).sin(),
        24,
        16,
        weight=parameter(16, 24),
    ),
    "class token": on_tokens(
        lambda b, x: (torch.cat([b.token.expand(x.size(0), -1, -1), x], 1) + b.places).cumsum(1)[
            :, 1:
        ],
        token=parameter(1, 1, 24),
        places=parameter(1, 17, 24),
    ),
    "separate heads": on_tokens(
        separate_heads,
        24,
        32,
        num_heads=4,
        head_dim=8,
        bias=parameter(4, 16, 16),
        **dict.fromkeys("qkv", linear(24, 32)),
    ),
    "inferred heads": on_tokens(
        inferred_heads, 24, 32, num_heads=8, head_dim=4, qkv=linear(24, 96)
    ),
    "heads in the batch": on_tokens(heads_in_the_batch, num_heads=3, qkv=linear(24, 72)),
    "einsum heads": on_tokens(einsum_heads, num_heads=4, scale=0.4, qkv=linear(24, 72)),
    "one head": on_tokens(one_head, q=linear(24, 12), k=linear(24, 12)),
    "self-attention layer": on_tokens(lambda b, x: b.layer(x, x, x)[0], layer=attention_layer()),
    "cross-attention layer": on_tokens(
        lambda b, x: b.layer(x, y := x.sin(), y, need_weights=False)[0], layer=attention_layer()
    ),
    "attention to another width": on_tokens(
        lambda b, x: b.layer(x, b.k(x), b.v(x))[0],
        layer=attention_layer(kdim=12, vdim=8),
        k=linear(24, 12),
        v=linear(24, 8),
    ),
    "encoder layer": on_tokens(
        lambda b, x: b.layer(x),
        layer=lambda: nn.TransformerEncoderLayer(24, 2, 32, batch_first=True),
    ),
    "gru": on_tokens(
        explicit_state, 24, 16, hidden_size=16, rnn=lambda: nn.GRU(24, 16, 2, batch_first=True)
    ),
    "projected lstm": on_tokens(
        lambda b, x: b.rnn(x.transpose(0, 1))[0].transpose(0, 1),
        rnn=lambda: nn.LSTM(24, 20, 2, bidirectional=True, proj_size=12),
    ),
    "lstm cell": on_tokens(unrolled, 24, 16, cell=lambda: nn.LSTMCell(24, 16)),
}


def chain(*names, channels=12):
    """A network of these blocks, for inputs (N, 3, 4, 4)."""
    blocks = [BLOCKS[name](channels) for name in names]
    return nn.Sequential(conv(3, channels, 3), *blocks, conv(channels, 5))


class Composed(nn.Module):
    """Blocks in series, joined by residual sums, products and concatenations."""

    def __init__(self, draw):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 12, 1), nn.ModuleList()
        self.joins = [draw.choice(["none", "add", "multiply", "concatenate"]) for _ in range(3)]
        width = 12
        for join in self.joins:
            block = BLOCKS[draw.choice(sorted(BLOCKS))](width)
            if block.inner.out_channels == width:
                # Without layers of its own, its construct meets its neighbours' constraints.
                block.inner = nn.Identity()
            if block.outer.in_channels == 24 and join == "none":
                block.outer, width = nn.Identity(), 24
            self.blocks.append(block)
            width *= 2 if join == "concatenate" else 1
        self.head = nn.Conv2d(width, 5, 1)

    def forward(self, x):
        x = self.stem(x)
        for block, join in zip(self.blocks, self.joins, strict=True):
            y = block(x)
            if join == "concatenate":
                y = torch.cat([x, y], 1)
            x = x + y if join == "add" else x * y.sigmoid() if join == "multiply" else y
        return self.head(x)
