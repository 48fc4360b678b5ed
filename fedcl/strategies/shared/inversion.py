"""Inputs made from a classifier alone, as in TARGET (Zhang et al. 2023).

generator's loss = label x CE(teacher(G(z)), random labels)
                 + statistics x sum over BatchNorm layers of (|mean - running| + |var - running|)
                 - boundary x KL(teacher || student), over the rows on which the two agree
"""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from fedcl.core.options import Options
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Tensors
from fedcl.learners.shared.distillation import close
from fedcl.methods import Layout, Passes, Server, fit
from fedcl.methods.eager import Adam
from fedcl.objectives.classification import divergence

NOISE = 256
_GENERATOR_LR = 0.002
_BETAS = (0.5, 0.999)
_NOISE_LR = 0.01
_STUDENT_LR = 0.001
_STUDENT_TEMPERATURE = 20


class Inversion(Options):
    """How the server makes inputs from the global model."""

    rounds: PositiveInt = 8
    """How many batches of inputs are made. More cover the old classes better, and cost time and
    bytes. The paper makes 32."""
    batch_size: Annotated[int, Field(ge=2)] = 256
    """How many inputs each batch has. More cost time and bytes."""
    steps: PositiveInt = 10
    """The steps of the generator and the noise for each batch. Raise it if the teacher
    misclassifies the inputs."""
    warmup: NonNegativeInt = 4
    """The batches that are made before the student joins in. Raise it with `rounds`; the paper has
    20."""
    student_steps: NonNegativeInt = 50
    """The student's steps after each later batch. More make the next inputs more varied, and take
    longer. The paper has 400."""
    label: NonNegativeFloat = 0.5
    """The weight of the teacher's cross-entropy. Raise it for inputs that are more clearly of one
    class."""
    statistics: NonNegativeFloat = 10.0
    """The weight of the term that matches the teacher's BatchNorm statistics. Raise it for inputs
    that are more like real ones."""
    boundary: NonNegativeFloat = 1.0
    """The weight of the disagreement between teacher and student. Raise it for inputs nearer to the
    decision boundaries."""
    generator: Literal["auto", "convolutional", "dense"] = "auto"
    """`auto` is convolutional for a model with 2D convolutions. Inputs that are not images always
    get the dense one."""

    @torch.enable_grad()
    def synthesize(self, server: Server) -> Tensor:
        """Inputs for the classes that the global model has met, scaled as the model takes them."""
        net = server.net("student")
        draw = server.generator("synthesis")
        layout = net.layout
        known = server.outputs(server.met)
        with seeded(int(draw.integers(2**62))):
            generator = Generator(layout, self.generator).to(layout.device, layout.dtype)
        teacher = Teacher(layout, server.weights)
        student = layout.initial()
        classes = known.nonzero().squeeze(1)
        pool: list[Tensor] = []
        for turn in range(self.rounds):
            noise = torch.from_numpy(draw.standard_normal((self.batch_size, NOISE)))
            noise = noise.to(layout.device, layout.dtype).requires_grad_()
            labels = classes[torch.from_numpy(draw.integers(len(classes), size=self.batch_size))]
            optimisers = (
                Adam(generator.parameters(), _GENERATOR_LR, _BETAS),
                Adam([noise], _NOISE_LR, _BETAS),
            )
            tried: list[tuple[float, Tensor]] = []
            for _ in range(self.steps):
                x = generator(noise)
                student_outputs = net(student, x) if turn >= self.warmup else None
                teacher_outputs, mismatch = teacher(x)
                loss = self.loss(
                    teacher=teacher_outputs,
                    mismatch=mismatch,
                    student=student_outputs,
                    y=labels,
                    known=known,
                )
                tried = [min([*tried, (loss.item(), x.detach())], key=lambda one: one[0])]
                loss.backward()
                for adam in optimisers:
                    adam.step()
                    adam.zero_grad()
            pool.append(tried[0][1])
            if self.warmup <= turn < self.rounds - 1:
                picks = draw.integers(len(pool), size=self.student_steps)
                batches = [pool[n] for n in picks]
                student = _train_student(net, student, teacher, batches=batches, known=known)
        return torch.cat(pool)

    def loss(
        self, teacher: Tensor, mismatch: Tensor, student: Tensor | None, y: Tensor, known: Tensor
    ) -> Tensor:
        """The generator's loss: the teacher should be sure of `y`, and the student should
        differ."""
        loss = self.label * cross_entropy(close(teacher, known), y) + self.statistics * mismatch
        if student is None:
            return loss
        agree = close(student, known).argmax(1) == close(teacher, known).argmax(1)
        return loss - self.boundary * (divergence(student, teacher, known, 1) * agree).mean()


class Teacher:
    """A fixed model. It gives its outputs, and how far a batch is from its running statistics."""

    def __init__(self, layout: Layout, weights: Tensors) -> None:
        self._module = layout.load(layout.state_dict(weights))
        for parameter in self._module.parameters():
            parameter.requires_grad = False
        self._terms: list[Tensor] = []
        for layer in self._module.modules():
            if isinstance(layer, _BatchNorm) and layer.track_running_stats:
                layer.register_forward_pre_hook(self._compare)

    def _compare(self, layer: _BatchNorm, given: tuple[Tensor, ...]) -> None:
        assert layer.running_mean is not None and layer.running_var is not None
        variance, mean = torch.var_mean(given[0].transpose(0, 1).flatten(1), 1, correction=0)
        self._terms += [(mean - layer.running_mean).norm(), (variance - layer.running_var).norm()]

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self._terms = []
        return self._module(x), sum(self._terms, x.new_zeros(()))


class Generator(nn.Module):
    """From noise to inputs. Pixels lie between 0 and 1 before the data's own standardising."""

    def __init__(self, layout: Layout, kind: str) -> None:
        super().__init__()
        catalog = layout.catalog
        shape = layout.catalog.input_shape
        convolves = any(isinstance(layer, nn.Conv2d) for layer in layout.module.modules())
        if len(shape) == 3 and (kind == "convolutional" or (kind == "auto" and convolves)):
            self.body = _convolutional(*shape)
        else:
            hidden = nn.Linear(NOISE, NOISE, bias=False), nn.BatchNorm1d(NOISE), nn.LeakyReLU(0.2)
            last = nn.Linear(NOISE, math.prod(shape)), nn.Unflatten(1, shape)
            self.body = nn.Sequential(*hidden, *last)
        self._scaling = catalog.record["scaling"]
        self._bounded = catalog.binary or self._scaling["divisor"] != 1

    def forward(self, noise: Tensor) -> Tensor:
        x: Tensor = self.body(noise)
        if not self._bounded:
            return x
        by_channel = (-1, *[1] * (x.ndim - 2))
        mean = x.new_tensor(self._scaling["mean"] or [0]).view(by_channel)
        std = x.new_tensor(self._scaling["std"] or [1]).view(by_channel)
        return (x.sigmoid() - mean) / std


def _convolutional(channels: int, height: int, width: int) -> nn.Sequential:
    small = (math.ceil(height / 4), math.ceil(width / 4))
    half = (math.ceil(height / 2), math.ceil(width / 2))
    layers = nn.Sequential(
        nn.Linear(NOISE, 128 * math.prod(small)),
        nn.Unflatten(1, (128, *small)),
        nn.BatchNorm2d(128),
    )
    for size, made in ((half, 128), ((height, width), 64)):
        convolution = nn.Conv2d(128, made, kernel_size=3, padding=1, bias=False)
        layers.extend([nn.Upsample(size), convolution, nn.BatchNorm2d(made), nn.LeakyReLU(0.2)])
    return layers.append(nn.Conv2d(64, channels, kernel_size=3, padding=1))


def _train_student(
    net: Passes, student: Tensors, teacher: Teacher, batches: list[Tensor], known: Tensor
) -> Tensors:
    statistics = {name: student[name].clone() for name in net.layout.buffers}

    def loss(weights: Tensors, x: Tensor) -> Tensor:
        outputs = net.train()(weights | statistics, x)
        kl = divergence(outputs, teacher(x)[0], known, _STUDENT_TEMPERATURE)
        return _STUDENT_TEMPERATURE**2 * kl.mean()

    trained = {name: student[name] for name in net.layout.trainable}
    return fit(trained, loss, batches, _STUDENT_LR) | statistics
