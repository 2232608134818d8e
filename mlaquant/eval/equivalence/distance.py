"""How far a tensor is from the reference's, and how far rounding can take it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Rounding to 4 bits gives a relative error near 0.1, zeros give 1, and unrelated values 1.4. A solver that weighs
# outputs heaps noise as large as the weights on rows that matter little, but it leaves their gain near 1.
_MAX_ERROR, _MAX_ROW_ERROR = 0.75, 4.0
_MAX_GAIN_ERROR, _MAX_ROW_GAIN_ERROR = 0.2, 0.5
_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Distance:
    error: float
    """|got - expected| / |expected|"""
    median_row_error: float
    is_rounding: bool


EQUAL, UNRELATED = Distance(0.0, 0.0, True), Distance(math.inf, math.inf, False)


def distance(got: Tensor, expected: Tensor) -> Distance:
    if got.squeeze().shape != expected.squeeze().shape:
        return UNRELATED
    if not expected.is_floating_point() or not expected.numel():
        return _exactly(got, expected)
    rows = len(expected) if expected.ndim > 1 else 1
    step, sums = max(1, _CHUNK_VALUES * rows // expected.numel()), []
    for ours, theirs in zip(got.reshape(rows, -1).split(step), expected.reshape(rows, -1).split(step), strict=True):
        theirs = theirs.float()
        change = ours.float() - theirs
        pairs = (change, change), (theirs, theirs), (change, theirs)
        sums.append(torch.stack([torch.linalg.vecdot(*pair) for pair in pairs]))
    errors, lengths, along = torch.cat(sums, dim=1).double().cpu()
    if not errors.any():
        return EQUAL
    if not errors.isfinite().all():  # a bound, such as Gemma 4's on a linear's inputs, may be infinite in both
        return _exactly(got, expected)
    # The gain is the factor on `expected` that fits best. A row shorter than the average one is measured by that.
    error, gain_error = (errors.sum() / lengths.sum()).sqrt(), (along.sum() / lengths.sum()).abs()
    lengths = lengths.clamp_min(lengths.mean())
    row_errors, row_gain_errors = (errors / lengths).sqrt(), (along / lengths).abs()
    whole_fits = error <= _MAX_ERROR and gain_error <= _MAX_GAIN_ERROR
    rows_fit = row_errors.max() <= _MAX_ROW_ERROR and row_gain_errors.max() <= _MAX_ROW_GAIN_ERROR
    return Distance(float(error), float(row_errors.median()), bool(whole_fits and rows_fit))


def _exactly(got: Tensor, expected: Tensor) -> Distance:
    return EQUAL if bool((got.flatten() == expected.flatten()).all()) else UNRELATED
