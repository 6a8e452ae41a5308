"""Each framework method gives that framework's type. This file is checked, and never run.

Where a framework is missing or has no annotations, its type is Any on both sides, and the checks
show only that this causes no error.
"""

# pyright: reportMissingImports=false, reportMissingModuleSource=false
# mypy: disable-error-code="import-not-found, import-untyped, type-arg"

from typing import assert_type

import jax
import pyarrow as pa
import tensorflow as tf
import torch

import tensorlib as tl


def each_framework_has_its_type(tensor: tl.Tensor) -> None:
    assert_type(tensor.torch(), torch.Tensor)
    assert_type(tensor[0].T.torch(copy=True), torch.Tensor)
    assert_type(tensor.jax(), jax.Array)
    assert_type(tensor.tensorflow(), tf.Tensor)
    assert_type(tensor.arrow(), pa.Array)


def a_bundle_loads_into_a_model(bundle: tl.Bundle, model: torch.nn.Module) -> None:
    model.load_state_dict(bundle.torch(), assign=True)
