"""Conversions to and from frameworks. Each framework is imported only when it is first used."""

from .._tensor import EXPORTERS
from . import arrow, jax, tensorflow, torch

EXPORTERS.update(
    arrow=arrow.export, jax=jax.export, tensorflow=tensorflow.export, torch=torch.export
)
torch.support_default_collate()
