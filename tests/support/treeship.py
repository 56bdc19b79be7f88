"""A Treeship workspace, written from its published formats with none of our own code."""

import json
import os
import time
from base64 import urlsafe_b64encode
from contextlib import suppress
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

RECEIPT = "application/vnd.treeship.receipt.v1+json"


def _text(data):
    return urlsafe_b64encode(data).rstrip(b"=").decode()


class Ship:
    def __init__(self, parent):
        self.directory = parent / ".treeship"
        self.store, self.markers = self.directory / "artifacts", self.directory / "halts"
        for name in ("artifacts", "halts", "keys"):
            (self.directory / name).mkdir(parents=True)
        self.index = self.store / "index.json"
        self.index.write_bytes(b'{"entries": []}')
        self.keys = {}
        self.default = self.add_key()
        self._save_manifest()
        self.config = self.directory / "config.json"
        fields = {"ship_id": "ship_1", "storage_dir": "artifacts", "keys_dir": "keys"}
        self.config.write_text(
            json.dumps({**fields, "default_key_id": "stale", "secret": "hunter2"})
        )

    def add_key(self):
        key_id = "key_" + os.urandom(8).hex()
        self.keys[key_id] = Ed25519PrivateKey.generate()
        self._save_key(key_id)
        return key_id

    def add_agent_key(self):
        key_id = self.add_key()
        self._save_manifest()
        return key_id

    def rotate(self):
        old, self.default = self.default, self.add_key()
        self._save_key(old, successor_key_id=self.default)
        self._save_manifest()

    def record(self, kind, payload, key_id=None):
        key_id = key_id or self.default
        statement = {"type": "treeship/receipt/v1", "system": "ship://ship_1", "kind": kind}
        body = json.dumps({**statement, "payload": payload, "meta": os.urandom(8).hex()}).encode()
        signed = f"DSSEv1 {len(RECEIPT)} {RECEIPT} {len(body)} ".encode() + body
        signature = {"keyid": key_id, "sig": _text(self.keys[key_id].sign(signed))}
        envelope = {"payload": _text(body), "payloadType": RECEIPT, "signatures": [signature]}
        record_id = "art_" + sha256(signed).hexdigest()[:32]
        (self.store / f"{record_id}.json").write_text(json.dumps({"envelope": envelope}))
        self._add_to_index(record_id)
        return record_id

    def halt(self, actor, key_id=None):
        order = {"schema": "halt.v1", "actor": actor, "issued_at": "2026-01-01T00:00:00Z"}
        halt_id = self.record("halt.v1", {**order, "action": "halt", "reason": "why"}, key_id)
        (self.markers / "marker.json").write_text(json.dumps({**order, "halt": halt_id}))
        return halt_id

    def lift(self, actor, halt_id, key_id=None):
        order = {"action": "lift", "actor": actor, "halt": halt_id}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.record("halt.v1", {**order, "issued_at": now}, key_id)
        (self.markers / "marker.json").unlink(missing_ok=True)

    def _add_to_index(self, record_id):
        entry = json.dumps({"id": record_id, "payload_type": RECEIPT}, indent=2)
        with suppress(FileNotFoundError), self.index.open("r+b") as index:
            is_first = index.seek(-2, os.SEEK_END) < 20
            index.write(f"{'' if is_first else ','}{entry}]}}".encode())

    def _save_key(self, key_id, **more):
        public = list(self.keys[key_id].public_key().public_bytes_raw())
        file = self.directory / "keys" / f"{key_id}.json"
        file.write_text(json.dumps({"public_key": public, **more}))

    def _save_manifest(self):
        manifest = {"default_key_id": self.default, "key_ids": list(self.keys)}
        (self.directory / "keys" / "manifest.json").write_text(json.dumps(manifest))
