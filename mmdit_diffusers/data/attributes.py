"""Attributes as a field: what the model stores about each, and every sample's features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..pipeline_mmdit import Attributes, AttributeValues
from ..storage import Json
from .cache import Dataset
from .fields import Batch, Choices, Field

KNOTS = 9  # quantiles, between which a number is spread evenly however skewed it is
MOST_VALUES = 20_000  # of one category or list of tags


def words_of(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def describe_attributes(data: Dataset) -> list[dict[str, Json]]:
    """The `attributes` of a new model's config."""
    described = []
    for name, kind in data.attribute_kinds.items():
        given = [row[name] for row in data.attributes if name in row]
        if kind == "number":
            knots = np.unique(np.quantile(given, np.linspace(0, 1, KNOTS)))
            described.append({"name": name, "kind": kind, "features": 2, "knots": knots.tolist()})
            continue
        values = sorted({word for value in given for word in words_of(value)})
        if len(values) > MOST_VALUES:
            raise UserError(
                f"The attribute {name!r} has {len(values):,} values, and the limit is {MOST_VALUES:,}. Leave it out of"
                " --attribute_columns, or give it as --caption_column."
            )
        described.append({"name": name, "kind": kind, "features": 1 + len(values), "values": values})
    return described


def known_values(row: AttributeValues, attributes: Attributes) -> AttributeValues:
    """A held-out sample may have a category or a tag that training lacks."""
    known = {}
    for name, value in row.items():
        attribute = attributes.by_name[name]
        if attribute.kind == "tags":
            known[name] = [word for word in words_of(value) if word in attribute.places]
        elif attribute.kind == "number" or value in attribute.places:
            known[name] = value
    return known


@dataclass(frozen=True)
class AttributeFeatures(Field):
    """Stored sparsely, since a sample has few of the tags that there are."""

    places: Tensor  # (N, the most that a sample has)
    amounts: Tensor  # the same shape, and zero in the padding
    owners: Tensor  # (features,): the index of the attribute that each belongs to
    count: int  # of attributes
    dropout: float  # of each by itself, so that a call may leave any of them out

    @classmethod
    def of(cls, values: Sequence[AttributeValues], attributes: Attributes, dropout: float) -> Self:
        rows = [attributes.features(known_values(row, attributes)) for row in values]
        places = np.zeros((len(rows), max(1, *map(len, rows))), np.int32)
        amounts = np.zeros(places.shape, np.float32)
        for index, features in enumerate(rows):
            places[index, : len(features)] = list(features)
            amounts[index, : len(features)] = list(features.values())
        sizes = torch.tensor([attribute.size for attribute in attributes.by_name.values()])
        owners = torch.repeat_interleave(sizes)
        return cls(torch.from_numpy(places), torch.from_numpy(amounts), owners, len(sizes), dropout)

    def read(self, rows: Tensor) -> Batch:
        places = self.places[rows].long()
        return {"places": places, "amounts": self.amounts[rows], "owners": self.owners[places]}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        assert choices.dropped is not None and choices.draws is not None
        is_left_out = (choices.draws.draw(torch.rand, [self.count]) < self.dropout) | choices.dropped[:, None]
        amounts = stored["amounts"].masked_fill(is_left_out.gather(1, stored["owners"]), 0)
        features = amounts.new_zeros(len(amounts), len(self.owners))
        return {"attributes": features.scatter_add(1, stored["places"], amounts)}

    def null(self) -> Batch:
        return {"attributes": self.amounts.new_zeros(1, len(self.owners))}
