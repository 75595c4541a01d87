"""A small language model in nanoGPT's shape, with a place in each block where a test can make a NaN."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY = 32


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)
        # -1 makes a NaN in forward, and 0 in backward alone.
        self.register_buffer("gain", torch.ones(()), persistent=False)

    def forward(self, x):
        return self.c_proj(torch.sqrt(self.gain * (self.c_fc(x).square() + 1)))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = Mlp(width)

    def forward(self, x):
        heads = self.ln_1(x)[:, None]
        x = x + self.attn(
            nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, 0]
        )
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    def __init__(self, width=16, layers=3, checkpoints=False):
        super().__init__()
        self.checkpoints = checkpoints
        self.wte = nn.Embedding(VOCABULARY, width)
        self.h = nn.ModuleList(Block(width) for _ in range(layers))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens, targets):
        x = self.wte(tokens)
        for block in self.h:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return nn.functional.cross_entropy(self.lm_head(self.ln_f(x)).flatten(0, 1), targets.flatten())


def text(rows=4, length=8):
    tokens = (torch.randint(VOCABULARY, (rows, 1)) + torch.arange(length + 1)) % VOCABULARY
    return tokens[:, :-1], tokens[:, 1:]
