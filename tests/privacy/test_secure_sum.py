"""The protocol by itself, between sites and a server in one process."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from fedcl.privacy.secure.messages import (
    DECLINED,
    MASKED,
    RANGES,
    SURVIVORS,
    UNMASK,
    Message,
    client_list,
)
from fedcl.privacy.secure.options import SecureAggregation
from fedcl.privacy.secure.primitives import Vector, digest, sign
from fedcl.privacy.secure.quantization import Contribution, dequantize
from fedcl.privacy.secure.server import Greeting, SecureSum, SumFailed
from fedcl.privacy.secure.site import Identity, Participant

SETTINGS = SecureAggregation()
STEPS = [
    "shares",
    "ranges",
    "survivors of ranges",
    "unmasking of ranges",
    "update",
    "survivors of updates",
    "unmasking of updates",
]


def updates(size=50):
    """Of five sites. The tensors' sizes differ by a factor of 10^12."""
    draw = np.random.default_rng(0)
    return [
        {
            "narrow": torch.from_numpy(1e-6 * draw.standard_normal(size, np.float32)),
            "wide": torch.from_numpy(1e6 * draw.standard_normal(3)),
        }
        for _ in range(5)
    ]


class Network:
    """Site c has the weight c + 1. `silent` gives the step from which a site no longer answers."""

    def __init__(self, tensors, silent=None, change=lambda request: request):
        self.sites = [
            Participant(
                SETTINGS, c, digest("topic"), Contribution(own, c + 1, 10, 0.5, {}), Identity()
            )
            for c, own in enumerate(tensors)
        ]
        greetings = {c: Greeting.read(site.greeting) for c, site in enumerate(self.sites)}
        self.sum = SecureSum(SETTINGS, greetings, self.exchange)
        self.silent, self.change, self.answers = silent or {}, change, []

    def exchange(self, requests, take):
        there = [c for c in requests if len(self.answers) < self.silent.get(c, len(STEPS))]
        self.answers.append({c: self.sites[c].answer(self.change(requests[c])) for c in there})
        for client, answer in self.answers[-1].items():
            take(client, Message.read(answer.payload()))


@pytest.mark.parametrize("step", [*STEPS, None])
def test_the_sum_is_the_plain_quantised_sum_bit_for_bit_whenever_a_site_drops_out(step):
    tensors = updates()
    network = Network(tensors, {2: STEPS.index(step)} if step else {})
    total, shifts = network.sum.run()
    inside = [0, 1, 2, 3, 4] if step in (None, *STEPS[-2:]) else [0, 1, 3, 4]
    assert network.sum.clients == inside
    form = network.sum.form
    mean = dequantize(total, form, shifts, {}, torch.device("cpu"))
    for name, [words], [shift] in zip(tensors[0], form.words(total, shifts), shifts, strict=False):
        weighted = [(c + 1) * tensors[c][name].double().numpy() for c in inside]
        plain = sum(np.trunc(own * 2.0**shift).astype(np.int64) for own in weighted)
        assert words.tolist() == plain.tolist()
        exact = sum(weighted) / sum(c + 1 for c in inside)
        assert mean.tensors[name].numpy() == pytest.approx(exact, abs=1e-6 * abs(exact).max())
    assert (mean.rows, mean.loss) == (10 * len(inside), 0.5)


@pytest.mark.parametrize("step", range(len(STEPS)))
def test_with_too_few_sites_left_there_is_no_sum(step):
    with pytest.raises(SumFailed, match="needs 4 clients, and has 3"):
        Network(updates(), {0: step, 3: step}).sum.run()


def test_the_servers_view_of_one_site_looks_uniform_even_without_its_own_mask(monkeypatch):
    removed, add = {}, Vector.add_own_mask

    def watch(vector, seed, context, client, factor=1):
        if factor < 0:
            removed[client] = seed, context, client, factor
        add(vector, seed, context, client, factor)

    def chance(data):
        return chisquare(np.bincount(np.frombuffer(data, np.uint8), minlength=256)).pvalue

    monkeypatch.setattr(Vector, "add_own_mask", watch)
    network = Network(updates(20_000))
    total, _ = network.sum.run()
    seen = Vector(
        network.answers[STEPS.index("update")][1].expect(MASKED).field("vector"), len(total.wide)
    )
    assert chance(seen.data) > 1e-9 > chance(total.data)
    add(seen, *removed[1])
    assert chance(seen.data) > 1e-9


@pytest.mark.parametrize(
    ("arrived", "dropped", "words"),
    [
        ([0, 1, 2, 3, 4], [2], "both secrets of one site"),
        ([0, 1], [2, 3, 4], "sites"),
        ([0, 1, 2, 3], [], "other sites than those of the sum"),
    ],
)
def test_a_server_that_asks_for_more_than_a_sum_gets_no_share(arrived, dropped, words):
    lie = Message(SURVIVORS, {"arrived": client_list(arrived), "dropped": client_list(dropped)})
    network = Network(
        updates(), change=lambda request: lie if request.part == SURVIVORS else request
    )
    with pytest.raises(SumFailed):
        network.sum.run()
    assert [answer.part for answer in network.answers[-1].values()] == [DECLINED] * 5
    assert all(words in reason for reason in network.sum.declined.values())


def test_a_site_answers_one_request_to_unmask_and_no_second():
    network = Network(updates())
    network.sum.run()
    again = Message(SURVIVORS, {"arrived": client_list([0, 1, 3, 4]), "dropped": client_list([2])})
    assert network.sites[0].answer(again).part == DECLINED


def test_entries_of_any_size_keep_their_digits_in_a_tensor_of_statistics():
    draw = np.random.default_rng(1)
    sizes = np.array([1e-9, -1e-4, 1.0, -1e6, 1e15])
    tensors = [{"gram": torch.from_numpy(sizes * draw.uniform(1, 2, 5))} for _ in range(5)]
    network = Network(tensors)
    total, shifts = network.sum.run()
    mean = dequantize(total, network.sum.form, shifts, {}, torch.device("cpu")).tensors["gram"]
    exact = sum((c + 1) * tensors[c]["gram"] for c in range(5)) / 15
    torch.testing.assert_close(mean, exact, rtol=1e-7, atol=0)


@pytest.mark.parametrize("colluders", [0, 1, 2, 7])
@pytest.mark.parametrize("threshold", [0.5 + 1e-12, 0.6, 0.67])
def test_two_lists_can_never_both_have_enough_signatures(threshold, colluders):
    settings = SecureAggregation(threshold=threshold, colluders=colluders)
    for sites in range(3 + colluders, 101):
        honest_for_each = settings.needed(sites) - colluders
        assert 2 * honest_for_each > sites - colluders >= honest_for_each >= 3


class Stop(Exception):
    pass


def sites_at(part, settings, count):
    """Sites that have sent their vectors in that sum, and the sums that they have approved."""
    approved = []
    update = Contribution({"weight": torch.ones(3)}, 1, 10, 0.5, {})
    sites = [
        Participant(settings, c, digest("topic"), update, Identity(), approve=approved.append)
        for c in range(count)
    ]

    def exchange(requests, take):
        answers = {c: sites[c].answer(request) for c, request in requests.items()}
        if answers[0].part == part:
            raise Stop
        for client, answer in answers.items():
            take(client, answer)

    greetings = {c: Greeting.read(site.greeting) for c, site in enumerate(sites)}
    with pytest.raises(Stop):
        SecureSum(settings, greetings, exchange).run()
    approved.clear()
    return sites, approved


def signature(site, dropped, count):
    lists = {"arrived": client_list(set(range(count)) - dropped), "dropped": client_list(dropped)}
    return site.answer(Message(SURVIVORS, lists)).field("signature")


@pytest.mark.parametrize("part", [RANGES, MASKED])
@pytest.mark.parametrize(
    ("told_dropped", "helpers"),
    [
        ([set()] * 5, [0, 1, 2, 3, 4]),
        ([{4}, {4}, {4}, set(), set()], [0, 1, 2]),
        ([{4}, {4}, {0}, {0}, set()], []),
        ([{1}, {2}, {3}, {4}, {0}], []),
    ],
)
def test_only_sites_that_were_told_the_list_of_a_majority_hand_over_shares(
    part, told_dropped, helpers
):
    sites, approved = sites_at(part, SecureAggregation(threshold=0.6), 5)
    signed = {c: signature(sites[c], dropped, 5) for c, dropped in enumerate(told_dropped)}
    answers = [site.answer(Message.by_client(UNMASK, signed)) for site in sites]
    assert [c for c, answer in enumerate(answers) if answer.part == UNMASK] == helpers
    assert all("have signed" in answer.reason for answer in answers if answer.part != UNMASK)
    assert len(approved) == len(helpers)


@pytest.mark.parametrize(("declared", "helpers"), [(0, 4), (2, 0)])
def test_colluders_that_sign_both_lists_gain_nothing_once_they_are_declared(
    declared, helpers, monkeypatch
):
    sites, approved = sites_at(MASKED, SecureAggregation(threshold=0.6, colluders=declared), 6)
    statements = []

    def watch(secret, statement):
        statements.append(statement)
        return sign(secret, statement)

    monkeypatch.setattr("fedcl.privacy.secure.primitives.sign", watch)
    for honest, dropped in [((0, 1), {2}), ((2, 3), {0})]:
        signed = {c: signature(sites[c], dropped, 6) for c in honest}
        signed |= {c: sign(sites[c]._signing, statements[-1]) for c in (4, 5)}
        for client in honest:
            sites[client].answer(Message.by_client(UNMASK, signed))
    assert len(approved) == helpers


def test_a_signature_counts_only_for_the_site_that_made_it():
    sites, approved = sites_at(MASKED, SETTINGS, 5)
    copies = dict.fromkeys(range(5), signature(sites[0], set(), 5))
    assert "only 1 sites have signed" in sites[0].answer(Message.by_client(UNMASK, copies)).reason
    assert not approved
