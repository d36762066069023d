"""Whether a new model gets a memory of layouts. It helps where pictures share their outlines, as sprites do."""

import numpy as np
import torch
import torch.nn.functional as F

from ..data.cache import Dataset
from ..evaluation.likeness import Likeness

PICTURES_A_LAYOUT = 25  # so that none stands for a single picture
LEAST_LAYOUTS = 8
MOST_LAYOUTS = 128
COMPARED_PICTURES = 1000
COMPARED_VALUES = 2**24
NEIGHBOUR = 5  # nearer ones may be mere versions of a picture
LEAST_RECURRENCE = 0.35  # photographs have 0.2 to 0.3; icons, sprites and digits 0.4 to 0.7


def count_layouts(data: Dataset) -> int:
    count = min(MOST_LAYOUTS, data.total // PICTURES_A_LAYOUT)
    if data.bucket_sizes or count < LEAST_LAYOUTS or recurrence(data) < LEAST_RECURRENCE:
        return 0
    return count


def recurrence(data: Dataset) -> float:
    """The mean correlation of a picture's detail with that of a near neighbour, unshifted and unmirrored."""
    thumbnails = data.thumbnails
    count = min(COMPARED_PICTURES, COMPARED_VALUES // thumbnails[0].size)
    rows = np.sort(np.random.default_rng(0).permutation(len(thumbnails))[:count])
    likeness = Likeness(thumbnails.shape[1], thumbnails.shape[2], torch.device("cpu"), data.has_alpha)
    details = likeness.grid_detail(torch.from_numpy(thumbnails[rows])).flatten(1)
    distinct = F.normalize(details.unique(dim=0))
    if len(distinct) <= NEIGHBOUR:
        return 0.0
    correlations = distinct @ distinct.T
    return correlations.topk(NEIGHBOUR + 1).values[:, -1].mean().item()  # the first is with itself
