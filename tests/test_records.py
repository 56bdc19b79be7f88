"""The record format, checked against the specification and an independent COSE library."""

from hashlib import sha256

import cbor2
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from hypothesis import given
from hypothesis import strategies as st
from scitt_cose.cose_sign1 import verify_sign1
from support.ledgers import forge, new_key, own_key, records, refuse, sign_record

from treeship_a2a import InvalidRecord, Workspace, verify_receipt
from treeship_a2a.core.ed25519 import SigningKey, parse_public_key
from treeship_a2a.core.records import decode_record, record_length
from treeship_a2a.core.text import from_base64url
from treeship_a2a.errors import InvalidInput

KEY = SigningKey(bytes(range(32)))
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
maps = st.dictionaries(st.text(max_size=30), values, max_size=4)


def fields(**overrides):
    texts = dict.fromkeys(("kind", "workspace", "session", "timestamp", "system"), "x")
    links = {"seq": 0, "parent": None, "prev_order": None}
    return {**texts, **links, "payload": {}, "meta": {}, **overrides}


SAMPLE = sign_record(KEY, fields(payload={"actor": "agent://a"})).encode()


@pytest.fixture
def receipt(workspace):
    workspace.halt("agent://crawler", reason="a secret reason")
    return refuse("agent://crawler")[0]


@given(maps, maps, st.integers(0, 2**63 - 1))
def test_a_signed_record_decodes_to_itself(payload, meta, seq):
    record = sign_record(KEY, fields(payload=payload, meta=meta, seq=seq))
    data = record.encode()
    assert (record.payload, record.meta, record.seq) == (payload, meta, seq)
    assert record.is_signed_by(KEY.public)
    assert record.body == cbor2.dumps(cbor2.loads(record.body), canonical=True)
    assert record_length(b"??" + data + b"?", 2) == len(data)
    assert record_length(data[:-1], 0) is None


@given(maps)
def test_the_encoding_does_not_depend_on_key_order(meta):
    backwards = dict(reversed(meta.items()))
    assert sign_record(KEY, fields(meta=meta)).id == sign_record(KEY, fields(meta=backwards)).id


def test_no_flipped_bit_leaves_a_record_valid():
    survivors = []
    for bit in range(8 * len(SAMPLE)):
        data = bytearray(SAMPLE)
        data[bit // 8] ^= 1 << bit % 8
        try:
            survivors += [bit] * decode_record(bytes(data)).is_signed_by(KEY.public)
        except InvalidRecord:
            continue
    assert survivors == []


def envelope(body):
    return b"\xd2" + cbor2.dumps([decode_record(SAMPLE).protected, {}, body, bytes(64)])


BODY = decode_record(SAMPLE).body
MALFORMED = {
    "trailing bytes": SAMPLE + b"\x00",
    "trailing bytes in the payload": envelope(BODY + b"\x00"),
    "a duplicate key": envelope(bytes([BODY[0] + 1]) + BODY[1:] + cbor2.dumps("seq") + b"\x01"),
    "no tag": SAMPLE[1:],
    "a padded length": b"\xd2\x98\x04" + SAMPLE[2:],
    "deep nesting": envelope(b"\x81" * 100_000 + b"\x00"),
    "a tagged pattern": envelope(b"\xd8\x23\x63(a*"),
    "a huge declared length": b"\xd2\x84\x5b" + b"\x7f" * 8,
    "oversize": envelope(bytes(5 << 20)),
    "nothing": b"",
}


@pytest.mark.parametrize("name", MALFORMED)
def test_decoding_is_strict(name):
    with pytest.raises(InvalidRecord):
        decode_record(MALFORMED[name])


def test_an_independent_cose_library_verifies_a_receipt(workspace, receipt):
    public = Ed25519PublicKey.from_public_bytes(parse_public_key(workspace.root_key))
    pem = public.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    payload = verify_sign1(from_base64url(receipt.receipt), public_key_pem=pem).payload
    assert receipt.receipt_id == "art_" + sha256(payload).hexdigest()[:32]
    assert cbor2.dumps(cbor2.loads(payload), canonical=True) == payload


def test_a_receipt_chains_onto_its_halt_and_keeps_the_reason_out(workspace, receipt):
    *_, halt, stored = records(workspace)
    record = verify_receipt(receipt.receipt, key=workspace.root_key)
    assert record == stored
    assert (record.parent, record.prev_order, record.seq) == (
        halt.digest,
        halt.digest,
        halt.seq + 1,
    )
    assert record.session == halt.session
    assert record.payload == {
        "reason_class": "operator_revocation",
        "refused_kind": "action",
        "actor": "agent://crawler",
        "evidence_digest": halt.id,
        "description": "Work that asked for permission was refused.",
    }
    assert set(halt.payload) == {"schema", "action", "actor", "issued_at", "reason"}
    assert b"secret" not in record.encode()


@pytest.mark.parametrize(
    "save",
    [
        from_base64url,
        str.encode,
        lambda text: f" {text}\r\n",
        lambda text: text.encode("utf-8-sig"),
        lambda text: (text + "\r\n").encode("utf-16"),
        lambda text: text[:76] + "\n" + text[76:],
    ],
)
def test_a_receipt_verifies_however_it_was_saved(workspace, receipt, save):
    assert verify_receipt(save(receipt.receipt), workspace.root_key).id == receipt.receipt_id


def test_what_is_not_this_workspaces_receipt_raises(workspace, receipt, tmp_path):
    with pytest.raises(InvalidRecord, match="not signed by this workspace"):
        verify_receipt(receipt.receipt, Workspace(tmp_path / "other").root_key)
    with pytest.raises(InvalidRecord, match=r"not a blocked\.v1"):
        verify_receipt(records(workspace, "halt.v1")[0].encode(), workspace.root_key)
    with pytest.raises(InvalidRecord, match="text or bytes"):
        verify_receipt(None, workspace.root_key)
    with pytest.raises(InvalidInput, match="not a public key"):
        verify_receipt(receipt.receipt, "hunter2")


def test_a_key_cannot_vouch_for_itself(workspace):
    stranger = new_key()
    grant = {"action": "grant", "public_key": stranger.public, "rights": ["refuse"]}
    forged = forge(workspace, stranger, "blocked.v1", {}, store=False)
    by_itself = forge(workspace, stranger, "key.v1", grant, store=False)
    by_root = forge(workspace, own_key(workspace), "key.v1", grant, store=False)
    assert verify_receipt(forged.encode([by_root.encode()]), workspace.root_key).id == forged.id
    with pytest.raises(InvalidRecord):
        verify_receipt(forged.encode([by_itself.encode()]), workspace.root_key)
