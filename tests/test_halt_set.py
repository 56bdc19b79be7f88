"""The one rule, and the order book that feeds it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeship_a2a.core.actors import ANONYMOUS, Actors, uris_of
from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.halts import SCOPES, WORK_KINDS, Halt, HaltSet
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.state import OrderBook
from treeship_a2a.ledger.writer import Pen

NOW = 100
paths = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3).map("/".join)
uris = st.builds("{}://{}".format, st.sampled_from(["agent", "human"]), paths)
groups = st.lists(uris, max_size=2).map(tuple)
halts = st.builds(
    Halt,
    id=st.uuids().map(str),
    actor=uris | uris.map("{}/*".format) | st.sampled_from(["*", "agent://*", ANONYMOUS]),
    scope=st.sampled_from(sorted(SCOPES)),
    expires_at=st.sampled_from([None, NOW - 1, NOW, NOW + 1]),
    exempt=st.frozensets(uris, max_size=2),
    caller=st.none(),
    approvals=st.just(1),
)
requests = st.builds(Actors, groups, groups, groups)


def match(halt_list, actors, work="task"):
    return HaltSet(halt_list).match(actors, work, NOW)


def plainly_stops(halt, actors, work):
    """The rule as the documentation states it."""
    everyone = [*(actors.caller or [ANONYMOUS]), *actors.claimed, *actors.service]
    prefix = halt.actor[:-1] if halt.actor.endswith("*") else None
    named = any(a == halt.actor if prefix is None else a.startswith(prefix) for a in everyone)
    exempt = halt.exempt & {*actors.caller, *actors.service}
    in_force = halt.expires_at is None or halt.expires_at > NOW
    return named and in_force and not exempt and work in SCOPES[halt.scope]


@given(st.lists(halts, max_size=6), requests, st.sampled_from(WORK_KINDS))
def test_the_set_agrees_with_the_plain_rule(halt_list, actors, work):
    stopping = [halt for halt in halt_list if plainly_stops(halt, actors, work)]
    found = match(halt_list, actors, work)
    assert found[0] in stopping if stopping else found is None


@given(st.lists(halts, max_size=6), requests, uris)
def test_a_claim_can_only_get_a_request_refused(halt_list, actors, claim):
    with_claim = actors._replace(claimed=(claim, *actors.claimed))
    assert bool(match(halt_list, with_claim)) >= bool(match(halt_list, actors))


@given(halts, halts, requests, st.sampled_from(WORK_KINDS))
def test_reaching_as_far_means_stopping_as_much(one, other, actors, work):
    wide = other._replace(actor=one.actor).widened_by(one)
    assert wide.reaches_as_far_as(one)
    assert bool(match([wide], actors, work)) >= bool(match([one], actors, work))


@given(st.data(), st.lists(st.tuples(uris, st.booleans()), max_size=6))
def test_orders_give_the_same_halts_in_any_order_and_repeated(data, history):
    key = SigningKey(bytes(32))
    pen, standing = Pen(key, "wsp"), set()
    for actor, is_lifted in history:
        halt = pen.add("halt.v1", {"action": "halt", "actor": actor}, {})
        if is_lifted:
            pen.add("halt.v1", {"action": "lift", "actor": actor, "halt": halt.id}, {})
        else:
            standing.add(halt.id)
    book = OrderBook(Keyring(key.public))
    for order in data.draw(st.permutations(pen.orders * 2)):
        book.accept(order)
    assert {halt.id for halt in book.unlifted()} == standing


@pytest.mark.parametrize(
    ("target", "actor", "stopped"),
    [
        ("agent://Crawler/", "  AGENT://crawler// ", True),
        ("human://Zoë B", "human://zo%C3%AB%20b", True),
        ("human://auth0|123", "auth0|123", True),
        ("agent://system:serviceaccount:ns:x", "system:serviceaccount:ns:x", True),
        ("agent://acme/*", "agent://ACME/a/b", True),
        ("agent://acme:/*", "agent://acme:/a", True),
        ("agent://acme/*", "agent://acme/" + "x/" * 100_000, True),
        ("agent://acme/*", "agent://acme-labs/a", False),
        ("agent://acme", "agent://acme/a", False),
        ("agent://*", "human://a", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_spellings(target, actor, stopped):
    assert bool(match([Halt("h", target)], Actors(uris_of(actor)))) == stopped


def test_an_exemption_matches_exactly():
    halt = Halt("h", "*", exempt=frozenset({"human://ops"}))
    assert match([halt], Actors(uris_of("ops"))) is None
    assert match([halt], Actors(uris_of("Ops")))
    assert match([halt], Actors(("human://ops/",)))
