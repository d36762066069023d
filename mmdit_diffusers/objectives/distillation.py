"""Few-step distillation: learn the mean velocity over a jump in sigma, with guidance built in.

A jump is one guided Euler step of the teacher, followed by the student's own jump over the rest.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.draws import Draws
from ..data.fields import Batch
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..pipeline_mmdit import Guidance


@dataclass(frozen=True)
class Distillation:
    teacher: MMDiTTransformer2DModel
    guidance_scale: float
    null: Batch  # the conditions of one sample that has none
    shift: float
    teacher_steps: int
    guide: MMDiTTransformer2DModel | None = None  # the teacher's
    is_balanced: bool = False  # the teacher's guidance

    def sigma(self, place: Tensor) -> Tensor:
        """The teacher's sampling grid, from the data at place 0 to pure noise."""
        time = place / self.teacher_steps
        return self.shift * time / (1 + (self.shift - 1) * time)

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        start = (draws.stratified() * self.teacher_steps).floor().clamp(max=self.teacher_steps - 1) + 1
        end = ((2 * draws.uniform() - 1).clamp(min=0) * start).floor()  # half of the jumps go all the way
        return batch | {"start": start, "end": end, "noise": draws.normal(batch["data"])}

    def teacher_velocity(self, noisy: Tensor, timestep: Tensor, conditions: Batch) -> Tensor:
        velocity = self.teacher(noisy, timestep, **conditions).sample
        if self.guidance_scale == 1 or not (self.null or self.guide):
            return velocity
        null = {name: value.expand(len(noisy), *value.shape[1:]) for name, value in self.null.items()}
        null.pop("class_labels", None)  # which leaves the model's own null label
        if "control" in conditions:  # which guidance never leaves out
            null["control"] = conditions["control"]
        weaker = self.guide or self.teacher
        guidance = Guidance(self.guidance_scale, is_balanced=self.is_balanced and self.guide is not None)
        guided = guidance.steer(velocity, weaker(noisy, timestep, **null).sample, noisy)
        return self.teacher.within_range(guided, noisy, timestep)  # as the student's is

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        conditions = dict(batch)
        data = conditions.pop("data")
        noise = conditions.pop("noise")
        place = conditions.pop("start")
        start = self.sigma(place)
        middle = self.sigma(place - 1)
        end = self.sigma(conditions.pop("end"))
        step = (start - middle).view(-1, 1, 1, 1)
        jump = (start - end).view(-1, 1, 1, 1)

        noisy = data.lerp(noise, start.view(-1, 1, 1, 1))
        with torch.no_grad():
            velocity = self.teacher_velocity(noisy, 1000 * start, conditions)
            rest = model(noisy - step * velocity, 1000 * middle, jump=1000 * (middle - end), **conditions).sample
        prediction = model(noisy, 1000 * start, jump=1000 * (start - end), **conditions).sample
        return {"distillation": F.mse_loss(prediction, rest.lerp(velocity, step / jump))}
