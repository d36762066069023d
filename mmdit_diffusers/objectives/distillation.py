"""Few-step distillation: learn the mean velocity over a jump in sigma, with guidance built in.

A jump is one guided Euler step of the teacher, followed by the student's own jump over the rest.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Batch, Draws
from ..modeling_mmdit import MMDiTTransformer2DModel

TEACHER_STEPS = 16


@dataclass
class Distillation:
    teacher: MMDiTTransformer2DModel
    guidance_scale: float
    null: Batch  # the conditioning of one unconditional sample
    shift: float

    def sigma(self, place: Tensor) -> Tensor:
        """The teacher's sampling grid."""
        time = place / TEACHER_STEPS
        return self.shift * time / (1 + (self.shift - 1) * time)

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        start = (draws.stratified() * TEACHER_STEPS).floor().clamp(max=TEACHER_STEPS - 1) + 1
        end = ((2 * draws.uniform() - 1).clamp(min=0) * start).floor()  # half of the jumps go all the way
        return batch | {"start": start, "end": end, "noise": draws.normal(batch["data"])}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        condition = dict(batch)
        data, noise, place = condition.pop("data"), condition.pop("noise"), condition.pop("start")
        start, middle, end = self.sigma(place), self.sigma(place - 1), self.sigma(condition.pop("end"))
        step, jump = (start - middle).view(-1, 1, 1, 1), (start - end).view(-1, 1, 1, 1)
        noisy = data.lerp(noise, start.view(-1, 1, 1, 1))
        with torch.no_grad():
            velocity = self.teacher(noisy, 1000 * start, **condition).sample
            if self.null and self.guidance_scale != 1:
                null = {key: value.expand(len(data), *value.shape[1:]) for key, value in self.null.items()}
                velocity = self.teacher(noisy, 1000 * start, **null).sample.lerp(velocity, self.guidance_scale)
                velocity = self.teacher.within_range(velocity, noisy, 1000 * start)  # as the student's is
            rest = model(noisy - step * velocity, 1000 * middle, jump=1000 * (middle - end), **condition).sample
        prediction = model(noisy, 1000 * start, jump=1000 * (start - end), **condition).sample
        return F.mse_loss(prediction, rest.lerp(velocity, step / jump))
