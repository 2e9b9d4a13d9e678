"""The model and data that the examples share: a small causal transformer that learns to continue sequences."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, LENGTH, WIDTH = 64, 32, 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class TinyTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, sequences):
        """The loss of predicting each next token."""
        hidden = self.encoder(self.tokens(sequences[:, :-1]) + self.positions, mask=self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), sequences[:, 1:].flatten())


def make_loader(batches, batch_size=16):
    """Sequences that count upwards, each from its own start and with its own stride."""
    starts = torch.randint(VOCABULARY, (batches * batch_size, 1))
    strides = torch.randint(1, 4, (batches * batch_size, 1))
    return DataLoader(TensorDataset((starts + strides * torch.arange(LENGTH + 1)) % VOCABULARY), batch_size)
