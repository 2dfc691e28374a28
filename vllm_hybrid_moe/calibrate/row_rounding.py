"""Error-compensated rounding of rows to the trellis, a plane at a time.

As in rounding.py, but a ring of the trellis is chosen whole, so errors pass between rings and not
within one. No error passes between rows, since a token may read any of them without the others.
"""

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.calibrate.rounding import Feedback, factor
from vllm_hybrid_moe.formats.rotation import rotate_row
from vllm_hybrid_moe.formats.trellis import in_levels
from vllm_hybrid_moe.layout import CHUNK, GROUP
from vllm_hybrid_moe.native.rounding import search_trellis

# Of the mean diagonal, for the base and for later planes. Feedback moves a plane's error to where
# it does least harm, but enlarges it, and the next plane has to code all of it.
DAMPINGS = (1.5, 0.7)
# Less than with plain rounding, to leave room for that.
SPREAD = 18.25
# Feedback undoes some of the base's shrinkage by itself.
BASE_GAIN = 1.04
# Errors are passed on to so many columns in one product.
_STRETCH = 256


def ring_feedback(moment: Tensor) -> Feedback:
    """For the base and for later planes, from the second moment of what the rows meet."""
    return factor(moment, CHUNK, DAMPINGS)


def _round_plane(left: Tensor, feedback: Tensor, plane: int) -> Tensor:
    """uint8 [rows, columns / 4]. What it codes is taken from `left`."""
    words = []
    for start in range(0, left.shape[1], _STRETCH):
        carried = left[:, :start] @ feedback[start : start + _STRETCH, :start].T
        for number, earlier in enumerate(carried.split(CHUNK, 1)):
            ring = slice(at := start + number * CHUNK, at + CHUNK)
            passed = torch.addmm(earlier, left[:, start:at], feedback[ring, start:at].T)
            aims = (left[:, ring] + passed).cpu()
            words.append(search_trellis(aims, range(plane, plane + 1))[0])
            left[:, ring] = aims.to(left.device) - passed
    return torch.cat(words, 1)


def round_rows(rows: Tensor, feedback: Tensor, covered: np.ndarray) -> tuple[Tensor, Tensor]:
    """What `lay_out` takes for one projection, from its rows over their columns' scale."""
    left, scales = in_levels(rotate_row(rows), SPREAD)
    left = left.unflatten(0, (-1, GROUP))
    counts = [count for count in (GROUP, *covered.tolist()) if count]
    planes = torch.zeros(len(counts), len(left), GROUP, left.shape[2] // 4, dtype=torch.uint8)
    for plane, count in enumerate(counts):
        left = left[:, :count].contiguous()
        words = _round_plane(left.flatten(0, 1), feedback[min(plane, 1)], plane)
        planes[plane, :, :count] = words.unflatten(0, (-1, count))
    return planes.flatten(1, 2), scales
