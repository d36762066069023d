"""How alike two pictures are in their detail, under the mirror and shift that suit them best.

A picture's detail is the difference of two Gaussian blurs, read on a fixed grid. The narrow blur drops noise and what
a VAE loses; the wide one drops the patches of colour that any blurry sample shares with some training picture.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# Lengths are in units of 1/32 of the picture's side, so that every size and aspect is treated alike.
SIDE = 32
STRIDE = 2
GRID = SIDE // STRIDE
NARROW_BLUR = 0.9
WIDE_BLUR = 2.5
MAX_SHIFT = 4
MAX_CHANNELS = 4
FLAT_DETAIL = 0.25  # in grey levels of 255: fainter detail than this is rounding, and correlates with nothing


def blur_matrix(positions: Tensor, length: int, sigma: float) -> Tensor:
    """(positions, length): reads a Gaussian blur of a line of `length` pixels at each position."""
    pixel = SIDE / length
    centres = (torch.arange(length, device=positions.device) + 0.5) * pixel
    sigma = max(sigma, pixel / 3)  # a position between two large pixels must still see both
    weights = (-0.5 * ((positions[:, None] - centres) / sigma).square()).softmax(dim=1)
    return F.threshold(weights, 1e-9, 0)  # the far tails would be subnormal, which slows a CPU down


def to_float(pixels: Tensor, alpha: bool) -> Tensor:
    """From stored pixels (B, H, W, C) to grey levels of 255. Many bands are averaged into a few."""
    levels = pixels.float()
    if pixels.dtype != torch.uint8:
        levels *= 255 / torch.iinfo(pixels.dtype).max
    if alpha:  # on a mid grey, against which both white and black sprites show
        return 128 + (levels[..., :-1] - 128) * levels[..., -1:] / 255
    if pixels.shape[3] <= MAX_CHANNELS:
        return levels
    groups = levels.tensor_split(MAX_CHANNELS, dim=3)
    return torch.stack([group.mean(dim=3) for group in groups], dim=3)


class Blur:
    """A Gaussian blur, read at the same positions down and across."""

    def __init__(self, height: int, width: int, positions: Tensor, sigma: float) -> None:
        self.down = blur_matrix(positions, height, sigma)
        self.across = blur_matrix(positions, width, sigma)

    def __call__(self, images: Tensor) -> Tensor:
        """From float (B, H, W, C) to (B, C, positions, positions)."""
        rows = torch.bmm(self.down.expand(len(images), -1, -1), images.flatten(2))  # (B, positions, W * C)
        planes = rows.unflatten(2, images.shape[2:]).permute(0, 3, 1, 2)  # (B, C, positions, W)
        return planes.contiguous() @ self.across.T


class Detail:
    """What a narrow blur keeps and a wide one does not."""

    def __init__(self, height: int, width: int, positions: Tensor, alpha: bool) -> None:
        self.alpha = alpha
        self.narrow = Blur(height, width, positions, NARROW_BLUR)
        self.wide = Blur(height, width, positions, WIDE_BLUR)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From stored pixels (B, H, W, C) to float (B, C, positions, positions)."""
        images = to_float(pixels, self.alpha)
        return self.narrow(images) - self.wide(images)


def shifted_grids(lattice: Tensor) -> Tensor:
    """From (B, C, SIDE - 1, SIDE - 1) to (B, shifts, C * GRID * GRID), with zeros beyond the picture's edge."""
    padded = F.pad(lattice, [MAX_SHIFT] * 4)
    windows = padded.unfold(2, SIDE - 1, 1).unfold(3, SIDE - 1, 1)  # (B, C, down, across, SIDE - 1, SIDE - 1)
    grids = windows[..., ::STRIDE, ::STRIDE]
    return grids.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


class Likeness:
    """Compares pictures of one size."""

    def __init__(self, height: int, width: int, device: torch.device, alpha: bool = False) -> None:
        self.alpha = alpha
        lattice = torch.arange(1, SIDE, device=device)  # every position that a shift can bring onto the grid
        self.grid_detail = Detail(height, width, lattice[::STRIDE], alpha)
        self.lattice_detail = Detail(height, width, lattice, alpha)
        inside = torch.ones(1, 1, SIDE - 1, SIDE - 1, device=device)
        self.overlaps = shifted_grids(inside)[0]  # (shifts, GRID * GRID)

    def thumbnails(self, pixels: Tensor) -> Tensor:
        """From stored pixels (B, H, W, C) to float (B, C, GRID, GRID)."""
        return self.grid_detail.narrow(to_float(pixels, self.alpha))

    def distances(self, pixels: Tensor, candidates: Tensor) -> Tensor:
        """(B, K): from each stored picture (B, H, W, C) to its own candidates' `grid_detail` (B, K, C, GRID, GRID).

        The distance is sqrt(1 - r), for the best correlation r over the area that the two share: 0 for equal
        pictures, and 1 for unrelated or flat ones.
        """
        views = shifted_grids(self.lattice_detail(pixels))  # (B, shifts, values)
        both_ways = torch.cat([candidates, candidates.flip(4)], dim=1)  # (B, 2K, C, GRID, GRID)
        products = both_ways.flatten(2) @ views.mT  # (B, 2K, shifts)

        least_energy = views.shape[2] * FLAT_DETAIL**2
        view_energy = torch.linalg.vector_norm(views, dim=2).square()[:, None]  # (B, 1, shifts)
        candidate_energy = both_ways.square().sum(dim=2).flatten(2) @ self.overlaps.T  # (B, 2K, shifts)
        energy = view_energy.clamp(min=least_energy) * candidate_energy.clamp(min=least_energy)

        correlations = (products * energy.rsqrt()).amax(dim=2)  # (B, 2K)
        best = correlations.unflatten(1, (2, -1)).amax(dim=1)
        return (1 - best).clamp(0, 1).sqrt()
