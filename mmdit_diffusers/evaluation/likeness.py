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
    return (-0.5 * ((positions[:, None] - centres) / sigma).square()).softmax(dim=1)


def to_planes(pixels: Tensor) -> Tensor:
    """From uint8 (B, H, W, C) to float (B, C, H, W) around zero. Many bands are averaged into a few."""
    planes = pixels.permute(0, 3, 1, 2).contiguous().float().sub_(128)
    if planes.shape[1] > MAX_CHANNELS:
        groups = planes.tensor_split(MAX_CHANNELS, dim=1)
        planes = torch.stack([group.mean(dim=1) for group in groups], dim=1)
    return planes


def blur(planes: Tensor, positions: Tensor, sigma: float) -> Tensor:
    """From (B, C, H, W) to (B, C, positions, positions)."""
    down = blur_matrix(positions, planes.shape[2], sigma)
    across = blur_matrix(positions, planes.shape[3], sigma)
    return torch.einsum("bchx,yh->bcyx", planes @ across.T, down)


def grid_positions(device: torch.device) -> Tensor:
    return (torch.arange(GRID, device=device) + 0.5) * STRIDE


def thumbnails(pixels: Tensor) -> Tensor:
    """From uint8 (B, H, W, C) to float (B, C, GRID, GRID)."""
    return blur(to_planes(pixels), grid_positions(pixels.device), NARROW_BLUR)


def detail_at(pixels: Tensor, positions: Tensor) -> Tensor:
    planes = to_planes(pixels)
    return blur(planes, positions, NARROW_BLUR) - blur(planes, positions, WIDE_BLUR)


def detail(pixels: Tensor) -> Tensor:
    """From uint8 (B, H, W, C) to float (B, C, GRID, GRID)."""
    return detail_at(pixels, grid_positions(pixels.device))


def shifted_grids(lattice: Tensor) -> Tensor:
    """From (B, C, SIDE - 1, SIDE - 1) to (B, shifts, C * GRID * GRID), with zeros beyond the picture's edge."""
    padded = F.pad(lattice, [MAX_SHIFT] * 4)
    windows = padded.unfold(2, SIDE - 1, 1).unfold(3, SIDE - 1, 1)  # (B, C, down, across, SIDE - 1, SIDE - 1)
    grids = windows[..., ::STRIDE, ::STRIDE]
    return grids.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def aligned_distances(pixels: Tensor, candidates: Tensor) -> Tensor:
    """(B, K): from each uint8 picture (B, H, W, C) to its own candidates, given as detail (B, K, C, GRID, GRID).

    The distance is sqrt(1 - r), for the best correlation r over the area that the two share: 0 for equal pictures,
    and 1 for unrelated or flat ones.
    """
    lattice = detail_at(pixels, torch.arange(1, SIDE, device=pixels.device))
    views = shifted_grids(lattice)  # (B, shifts, values)
    overlaps = shifted_grids(torch.ones_like(lattice[:1, :1]))[0]  # (shifts, GRID * GRID)

    both_ways = torch.cat([candidates, candidates.flip(4)], dim=1)  # (B, 2K, C, GRID, GRID)
    products = both_ways.flatten(2) @ views.mT  # (B, 2K, shifts)
    candidate_energy = both_ways.square().sum(dim=2).flatten(2) @ overlaps.T  # (B, 2K, shifts)
    view_energy = torch.linalg.vector_norm(views, dim=2).square()[:, None]  # (B, 1, shifts)

    least_energy = views.shape[2] * FLAT_DETAIL**2
    energy = candidate_energy.clamp(min=least_energy) * view_energy.clamp(min=least_energy)
    correlations = (products * energy.rsqrt()).amax(dim=2)
    best = correlations.unflatten(1, (2, -1)).amax(dim=1)
    return (1 - best).clamp(0, 1).sqrt()
