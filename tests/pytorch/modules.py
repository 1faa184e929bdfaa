"""The layers of `resrun.nn` that torch.nn lacks, in PyTorch. Import this only in a test that has torch."""

import torch


class Residual(torch.nn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = body, shortcut or torch.nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class LayerNorm2d(torch.nn.LayerNorm):
    def __init__(self, channels):
        super().__init__(channels, 1e-6)

    def forward(self, x):
        return super().forward(x.movedim(1, 3)).movedim(3, 1)


class PixelLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.movedim(1, 3)).movedim(3, 1)


class LayerScale2d(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.randn(channels))

    def forward(self, x):
        return x * self.gamma[:, None, None]


class GlobalResponseNorm(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(channels)) for _ in range(2))

    def forward(self, x):
        norms = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
        shares = norms / (norms.mean(1, keepdim=True) + 1e-6)
        return x * shares * self.weight[:, None, None] + self.bias[:, None, None] + x
