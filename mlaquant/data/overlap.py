"""Telling whether evaluation text was calibrated on, without keeping the calibration text.

Every run of 16 tokens is hashed, and the runs with the lowest hashes are the sample. That choice depends on
the tokens alone, so two jobs sample the same runs however they cut or order a text.
"""

import base64

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from mlaquant.utils.errors import InputError

MAX_OVERLAP = 0.2
"""The `shared_share` from which a text is not held out."""

_RUN, _SHORT_RUN, _SAMPLED = 16, 8, 17_000
# Hashes are stored modulo this many times their number: an unseen run then matches once in as many tries,
# and the gaps between sorted values fit 16 bits.
_SPREAD = 2048


def sketch(ids: Tensor) -> str:
    """At most 46 KB of ASCII that stands for the sequences `ids`."""
    hashes = np.sort(_hashes(ids.flatten()))
    sample = np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))[:_SAMPLED]  # far faster than np.unique
    ceiling = int(sample[-1]) if len(sample) == _SAMPLED else 2**64 - 1
    sample = np.union1d(sample, _first_runs(ids))
    gaps = np.diff(np.sort(_shortened(sample, len(sample))), prepend=0)
    return f"{ceiling:x}:{base64.b64encode(gaps.astype('<u2').tobytes()).decode()}"


def shared_share(sketch: str, ids: Tensor) -> float:
    """The estimated share of the sequences `ids` that is in the sketched text. Repeated passages count once."""
    try:
        head, body = sketch.split(":")
        ceiling, known = np.uint64(int(head, 16)), np.frombuffer(base64.b64decode(body), "<u2").cumsum(dtype=np.int64)
    except (ValueError, OverflowError) as error:
        raise InputError(f"The sketch of the calibration text is damaged ({error}).") from error
    sequences = ids if ids.shape[1] >= _RUN else ids.reshape(1, -1)  # neighbours may come from different sources
    hashes = np.unique(np.concatenate([_hashes(sequence) for sequence in sequences]))
    sample = hashes[hashes <= ceiling]
    if not len(sample):
        sample = _first_runs(ids)
    return float(np.isin(_shortened(sample, len(known)), known).mean()) if len(sample) and len(known) else 0.0


def distinct_tokens(ids: Tensor) -> int:
    """How many tokens end a short run that is new in the text. A repeated word or line adds none."""
    return len(ids.flatten().unfold(0, min(_SHORT_RUN, ids.numel()), 1).unique(dim=0))


def _hashes(tokens: Tensor) -> NDArray[np.uint64]:
    data, width = tokens.cpu().numpy().astype("<u4").tobytes(), 4 * _RUN
    starts = range(0, len(data) - width + 1, 4)
    return np.fromiter((xxhash.xxh3_64_intdigest(data[i : i + width]) for i in starts), np.uint64)


def _first_runs(ids: Tensor) -> NDArray[np.uint64]:
    """One run from the start. It catches the same source in an evaluation too short to meet the sample."""
    return np.sort(_hashes(ids.flatten()[: 2 * _RUN]))[:1]


def _shortened(hashes: NDArray[np.uint64], count: int) -> NDArray[np.int64]:
    return (hashes % np.uint64(_SPREAD * count)).astype(np.int64)
