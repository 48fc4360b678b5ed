"""Whole runs against a loop over `torch.optim` that shares only the data and the first weights."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.training.rig import Federation, scenario

ORDERS = [[0, 1, 3], [1, 2, 0], [2, 0, 4]]
ROUNDS, EPOCHS, LR = 2, 3, 0.05


class Loop:
    def __init__(self, run, setting, strategy, learner, training):
        self.run, self.setting, self.strategy, self.learner = run, setting, strategy, learner
        self.training = training
        self.server = nn.Sequential(
            OrderedDict(
                flatten=nn.Flatten(),
                fc1=nn.Linear(64, 12),
                relu=nn.ReLU(),
                head=nn.Linear(12, 2 if setting == "domain" else 10),
            )
        ).double()
        self.server.load_state_dict(run.weights)
        self.nets = [copy.deepcopy(self.server) for _ in ORDERS]
        self.optimizers = [None for _ in ORDERS]
        self.memories = [[] for _ in ORDERS]
        self.curvatures = {}
        self.control = torch.zeros_like(flat(self.server))
        self.controls = [self.control for _ in ORDERS]

    def outputs(self, client, position, task):
        """The outputs that a row of `task` competes among."""
        if self.setting == "domain":
            return [0, 1]
        tasks = [task] if self.setting == "task" else ORDERS[client][: position + 1]
        return [output for t in tasks for output in (2 * t, 2 * t + 1)]

    def logits(self, client, position, of):
        x, y = self.run.data(client, of)
        among = self.outputs(client, position, ORDERS[client][of])
        return self.nets[client](x)[:, among], torch.tensor([among.index(n) for n in y.tolist()])

    def fisher(self, client, position, predicted):
        logits, y = self.logits(client, position, position)
        losses = cross_entropy(logits, logits.argmax(1) if predicted else y, reduction="none")
        parameters = list(self.nets[client].parameters())
        rows = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
        return sum(torch.cat([g.flatten() for g in row]) ** 2 for row in rows) / len(rows)

    def loss(self, client, position):
        kept = range(0 if self.learner["kind"] == "cumulative" else position, position + 1)
        rows = [cross_entropy(*self.logits(client, position, of), reduction="none") for of in kept]
        theta, loss = flat(self.nets[client]), torch.cat(rows).mean()
        loss += self.strategy.get("mu", 0) / 2 * ((theta - flat(self.server).detach()) ** 2).sum()
        for other, (f, anchor) in self.curvatures.items():
            if other != client:
                loss += self.strategy["strength"] * (f * (theta - anchor) ** 2).sum()
        for f, anchor in self.memories[client]:
            strength = self.learner["strength"] * self.learner.get("gamma", 1)
            loss += strength / 2 * (f * (theta - anchor) ** 2).sum()
        return loss + (self.control - self.controls[client]) @ theta, sum(map(len, rows))

    def train(self, client, position, round):
        net, options = self.nets[client], dict(self.training)
        net.load_state_dict(self.server.state_dict())
        life, kind = options.pop("optimizer_state", "round"), options.pop("optimizer", "sgd")
        if life == "round" or (round == 0 and (life == "task" or position == 0)):
            optimizer = torch.optim.Adam if kind == "adam" else torch.optim.SGD
            self.optimizers[client] = optimizer(net.parameters(), lr=LR, **options)
        if self.learner["kind"] == "stable-sgd":
            rate = max(LR * self.learner["gamma"] ** (position + 1), self.learner["floor"])
            self.optimizers[client].param_groups[0]["lr"] = rate
        for _ in range(EPOCHS):
            net.zero_grad()
            loss, rows = self.loss(client, position)
            loss.backward()
            self.optimizers[client].step()
        if round == ROUNDS - 1 and "ewc" in self.learner["kind"]:
            f = self.fisher(client, position, predicted=True)
            if "gamma" in self.learner and self.memories[client]:
                f += self.learner["gamma"] * self.memories[client].pop()[0]
            self.memories[client].append((f, flat(net).detach()))
        return rows

    def round(self, position, round):
        clients, kind = range(len(ORDERS)), self.strategy["kind"]
        sizes = [self.train(client, position, round) for client in clients]
        x, ends = flat(self.server).detach(), [flat(net).detach() for net in self.nets]
        if kind == "fedcurv":
            self.curvatures = {c: (self.fisher(c, position, False), ends[c]) for c in clients}
        if kind == "scaffold":
            self.controls = [
                self.controls[c] - self.control + (x - ends[c]) / (EPOCHS * LR) for c in clients
            ]
            self.control = sum(self.controls) / len(clients)
        sizes = [1 for _ in clients] if kind in ("fedcurv", "scaffold") else sizes
        mean = sum(n * end for n, end in zip(sizes, ends, strict=True)) / sum(sizes)
        nn.utils.vector_to_parameters(mean, self.server.parameters())


def flat(net):
    return nn.utils.parameters_to_vector(net.parameters())


def check(setting="task", strategy=None, learner=None, **training):
    strategy, learner = strategy or {"kind": "fedavg"}, learner or {"kind": "finetune"}
    run = Federation(
        scenario(
            data={"test_fraction": 0.85},
            tasks={"setting": setting, "order": ORDERS},
            strategy=strategy,
            learner=learner,
            training={"batch_size": "full", "epochs": EPOCHS, "lr": LR, **training},
            schedule={"rounds_per_task": ROUNDS},
        )
    )
    loop = Loop(run, setting, strategy, learner, training)
    for position in range(len(ORDERS[0])):
        for round in range(ROUNDS):
            loop.round(position, round)
    torch.testing.assert_close(
        run.play().weights, dict(loop.server.state_dict()), rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("life", ["round", "task", "run"])
@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": "adam"}], ids=str)
def test_the_optimiser_lives_as_long_as_it_is_told(options, life):
    check(optimizer_state=life, **options)


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"optimizer": "adam"}], ids=str)
def test_weight_decay(options):
    check(weight_decay=0.1, **options)


@pytest.mark.parametrize("learner", ["finetune", "cumulative"])
@pytest.mark.parametrize("setting", ["task", "domain", "class"])
def test_each_setting_trains_its_own_outputs(setting, learner):
    check(setting, learner={"kind": learner})


PROX, CURV = {"kind": "fedprox", "mu": 0.5}, {"kind": "fedcurv", "strength": 2}
EWC = {"kind": "ewc", "strength": 5}
ONLINE = {"kind": "online-ewc", "strength": 5, "gamma": 0.7}


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}], ids=["plain", "momentum"])
@pytest.mark.parametrize(
    ("strategy", "learner"),
    [(PROX, None), (CURV, None), (None, EWC), (None, ONLINE), (PROX, EWC), (CURV, ONLINE)],
    ids=["fedprox", "fedcurv", "ewc", "online-ewc", "fedprox-ewc", "fedcurv-online-ewc"],
)
def test_penalties_are_the_papers_sums(strategy, learner, options):
    check("class", strategy, learner, **options)


def test_scaffold():
    check(strategy={"kind": "scaffold"})


def test_stable_sgd_lowers_the_rate_to_its_floor():
    check(learner={"kind": "stable-sgd", "gamma": 0.5, "floor": 0.01}, momentum=0.8)
