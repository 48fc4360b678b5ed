"""AdamW, clipping and schedules, against torch's own on clients with uneven numbers of steps."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

import fedcl
from fedcl.core.randomness import generator
from fedcl.scenario import fingerprint
from fedcl.training.batches import plan_batches
from fedcl.training.optimizers import clipped
from tests.training.rig import USUAL_PROTOCOL, Federation, assert_agree, play, scenario

TASKS, ROUNDS, MU = 2, 2, 0.3
SCHEDULERS = {
    "cosine": lambda rule, steps: lr_scheduler.CosineAnnealingLR(rule, steps, 0.1 * 0.05),
    "steps": lambda rule, steps: lr_scheduler.MultiStepLR(rule, [steps // 4, steps // 2], 0.3),
    "warm": lambda rule, steps: lr_scheduler.SequentialLR(
        rule,
        [
            lr_scheduler.LinearLR(rule, 2 / steps, total_iters=steps // 2 - 1),
            lr_scheduler.CosineAnnealingLR(rule, steps // 2),
        ],
        [steps // 2],
    ),
    None: lambda rule, steps: lr_scheduler.ConstantLR(rule, 1),
}
SCHEDULES = {
    "cosine": {"kind": "cosine", "final": 0.1},
    "steps": {"kind": "steps", "milestones": [0.5, 0.25], "gamma": 0.3},
    "warm": {"kind": "cosine", "warmup": 0.5},
}


def torchs_rates(schedule, steps):
    """The rate of each of a span's steps."""
    rule = torch.optim.SGD([torch.zeros(1)], 0.05)
    scheduler = SCHEDULERS[schedule](rule, steps)
    for _ in range(steps):
        yield scheduler.get_last_lr()[0]
        rule.step(), scheduler.step()


def plain_round(run, start, client, number, schedule, over, mu):
    context, net = run.context, copy.deepcopy(start)
    training, rows = context.training, context.rows(client, [(number - 1) // ROUNDS], "train")
    plan = plan_batches(rows, training, 1, generator(context.seed, "batches", client, number, 0))
    span = {"round": 1, "task": ROUNDS, "run": TASKS * ROUNDS}[over]
    rates = list(torchs_rates(schedule, span * plan.steps))[(number - 1) % span * plan.steps :]
    rule = torch.optim.SGD(net.parameters(), momentum=training.momentum)
    rule = torch.optim.AdamW(net.parameters()) if training.optimizer == "adamw" else rule
    for step, count in enumerate(plan.counts):
        x, y, _ = context.fetch(plan.rows[step][:count])
        pairs = zip(net.parameters(), start.parameters(), strict=True)
        away = sum((own - first.detach()).square().sum() for own, first in pairs)
        rule.zero_grad()
        (cross_entropy(net(x), y) + mu / 2 * away).backward()
        if training.clip_norm:
            torch.nn.utils.clip_grad_norm_(net.parameters(), training.clip_norm)
        rule.param_groups[0]["lr"] = rates[step]
        rule.step()
    return len(rows), torch.nn.utils.parameters_to_vector(net.parameters()).detach()


@pytest.mark.parametrize(
    ("schedule", "over", "mu", "training"),
    [
        (None, "run", 0, {"optimizer": "adamw"}),
        (None, "run", MU, {"clip_norm": 0.4}),
        ("cosine", "round", MU, {}),
        ("cosine", "task", 0, {"optimizer": "adamw", "clip_norm": 0.4}),
        ("steps", "run", 0, {"momentum": 0.9}),
        ("warm", "run", 0, {}),
    ],
    ids=str,
)
def test_a_run_ends_as_a_loop_over_torchs_own(schedule, over, mu, training):
    ours = {"lr": 0.05, "lr_schedule": schedule and SCHEDULES[schedule] | {"over": over}}
    run = Federation(
        scenario(
            tasks={"setting": "domain", "order": "shared", "per_client": TASKS},
            strategy={"kind": "fedprox", "mu": mu},
            training=training | ours | {"batch_size": 8},
        )
    )
    assert len({-(-size // 8) for size in run.resolved.roster.sizes[:, 0]}) > 1
    net = run.resolved.layout.load(run.weights).double().requires_grad_()
    for number in range(1, TASKS * ROUNDS + 1):
        ends = [plain_round(run, net, c, number, schedule, over, mu) for c in range(3)]
        mean = sum(rows * end for rows, end in ends) / sum(rows for rows, _ in ends)
        torch.nn.utils.vector_to_parameters(mean, net.parameters())
    torch.testing.assert_close(run.play().weights, dict(net.state_dict()), rtol=0, atol=1e-9)


def test_a_schedule_reaches_the_layers_that_are_kept_as_factors():
    wide = scenario(
        model={"kind": "mlp", "hidden": [200, 200]},
        training={"batch_size": 4, "lr_schedule": "cosine"},
        tasks={"per_client": 1},
    )
    assert_agree(play(wide), play(wide, cohort=1), 1e-10)


def test_frozen_entries_do_not_count_towards_the_norm():
    gradients = {"a": torch.tensor([[3.0, 100], [0.3, 100]]), "b": torch.tensor([4.0, 0.4])}
    found = clipped(gradients, 1.0, {"a": torch.tensor([[False, True]])})
    torch.testing.assert_close(found["b"], torch.tensor([0.8, 0.4]))


def test_a_run_resumes_to_the_same_bits_in_the_middle_of_a_task():
    usual = scenario(learner="replay", training=USUAL_PROTOCOL | {"optimizer_state": "run"})
    first = Federation(usual).play(3)
    resumed = fedcl.testing.federation.Federation(fedcl.load_scenario(usual), saved=first.save())
    assert_agree(resumed.play(), first.play(), 0)


def test_a_key_that_was_unset_cannot_be_set_on_resuming(tmp_path):
    plain = fedcl.load_scenario(scenario(tasks={"per_client": 1}))
    changed = fedcl.load_scenario(plain, overrides=["training.clip_norm=1", "tasks.per_client=2"])
    assert fingerprint(changed) != fingerprint(plain)
    with pytest.raises(fedcl.InputError, match=r"clip_norm: was None and is now 1"):
        fedcl.resume(fedcl.run(plain, tmp_path, device="cpu").path, extend=changed)
