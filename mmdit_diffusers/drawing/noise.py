"""The noise that a picture starts from, by name. Variations and morphs are mixes of such noise."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..errors import UserError
from ..evaluation.generation import generators

TERM = re.compile(r"([0-9]{1,19}):([0-9]{1,19})(?:x([0-9]{0,4}\.?[0-9]{1,9}))?")
WEIGHT_DIGITS = 4  # so that a mix's name says exactly what it is


class Term(NamedTuple):
    """The noise of the picture with this number, among those of a seed."""

    seed: int
    number: int
    weight: float = 1.0


@dataclass(frozen=True)
class Noise:
    terms: tuple[Term, ...]  # all different, and the heaviest first

    @classmethod
    def of(cls, seed: int, number: int) -> Self:
        return cls((Term(seed, number),))

    @classmethod
    def mix(cls, terms: Iterable[Term]) -> Self:
        weights: dict[tuple[int, int], float] = defaultdict(float)
        for term in terms:
            weights[term.seed, term.number] += term.weight
        rounded = [Term(*name, round(weight, WEIGHT_DIGITS)) for name, weight in weights.items()]
        kept = [term for term in rounded if term.weight]
        if len(kept) == 1:
            return cls.of(kept[0].seed, kept[0].number)
        return cls(tuple(sorted(kept, key=lambda term: -term.weight)))

    @classmethod
    def parse(cls, name: str) -> Self:
        """The inverse of `str`."""
        terms = []
        for part in name.split("+"):
            match = TERM.fullmatch(part)
            if not match:
                raise UserError(f"--noise {name!r} is neither SEED:NUMBER, as 0:3 is, nor a mix like 0:3x0.9+7:0x0.4.")
            terms.append(Term(int(match[1]), int(match[2]), float(match[3] or 1)))
        noise = cls.mix(terms)
        if not noise.terms:
            raise UserError(f"--noise {name} has no weight above zero.")
        return noise

    def __str__(self) -> str:
        if len(self.terms) == 1:
            return f"{self.terms[0].seed}:{self.terms[0].number}"
        return "+".join(f"{term.seed}:{term.number}x{term.weight:g}" for term in self.terms)

    @property
    def seed(self) -> int:
        return self.terms[0].seed

    def scaled(self, length: float) -> list[Term]:
        """Its terms, weighted so that their sum has this standard deviation."""
        own_length = math.hypot(*(term.weight for term in self.terms))
        return [term._replace(weight=term.weight * length / own_length) for term in self.terms]

    def towards(self, other: "Noise", share: float) -> "Noise":
        """Along the sphere on which noise lies. A straight line would pass through noise that is too faint."""
        if share == 0:
            return self
        if share == 1:
            return other
        angle = share * math.pi / 2
        return Noise.mix([*self.scaled(math.cos(angle)), *other.scaled(math.sin(angle))])

    def varied(self, distance: float, seed: int, number: int) -> "Noise":
        """Towards noise of `seed` that it does not hold yet. At distance 1 nothing of it is left."""
        used = [term.number for term in self.terms if term.seed == seed]
        return self.towards(Noise.of(seed, max(used, default=-1) + 1 + number), distance)

    def draw(self, shape: Sequence[int]) -> tuple[Tensor, torch.Generator]:
        """The noise, and the generator that a call goes on with, as if it had drawn the noise itself."""
        terms = self.scaled(1)
        sources = [generators(term.seed, [term.number])[0] for term in terms]
        parts = [
            term.weight * torch.randn(shape, generator=source) for term, source in zip(terms, sources, strict=True)
        ]
        return torch.stack(parts).sum(dim=0), sources[0]
