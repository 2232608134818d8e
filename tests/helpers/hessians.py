"""Random Hessians, and the loss that the solver lowers."""

import torch


def random_gram(size, tokens=600):
    x = torch.randn(tokens, size) @ (torch.randn(size, size) / size**0.5 + torch.eye(size)) * torch.rand(size).add(0.3)
    return x.T @ x / x.square().sum(0).mean()


def loss(error, h, g=None):
    return float(((error if g is None else g.double() @ error) * (error @ h.double())).sum())
