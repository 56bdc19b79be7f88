"""Callers from tokens, against an issuer of the test's own."""

import asyncio
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from stage import free_port
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from support.agent import make_app
from support.clients import as_user, http, outcome, post
from support.commands import eventually
from support.ledgers import audit, refusals
from support.traces import halt

from treeship_a2a import HaltMiddleware, TreeshipError

pytest.importorskip("joserfc", reason="the jwt extra is not installed")
pytestmark = pytest.mark.filterwarnings("ignore:Passing a key")

TERMS = {"issuer": "https://issuer.test", "audience": "agents"}


class Issuer:
    def __init__(self):
        self.fetches = 0
        self.rotate()

    def rotate(self):
        self.key, self.kid = ec.generate_private_key(ec.SECP256R1()), str(time.monotonic())

    def jwks(self):
        self.fetches += 1
        public = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
        return {"keys": [{**public, "kid": self.kid}]}

    def token(self, sub="auth0|ann", key=None, algorithm="ES256", **more):
        claims = {"sub": sub, "iss": TERMS["issuer"], "aud": ["agents"], "exp": time.time() + 600}
        claims = {name: value for name, value in (claims | more).items() if value is not None}
        key = None if algorithm == "none" else key or self.key
        return as_user(jwt.encode(claims, key, algorithm, {"kid": self.kid, "nonce": "theirs"}))


@pytest.fixture
def issuer(serve):
    issuer = Issuer()
    issuer.url = serve(Starlette(routes=[Route("/", lambda _: JSONResponse(issuer.jwks()))]))
    return issuer


@pytest.fixture(params=["middleware", "proxy"])
def url(request, workspace, issuer, serve, effects):
    from identity import identify_by_jwt

    app = make_app(effects)
    if request.param == "middleware":
        identify_by_jwt(app, issuer.url, **TERMS)
        return serve(app)
    options = ["--jwks", issuer.url, "--issuer", TERMS["issuer"], "--audience", "agents"]
    return request.getfixturevalue("proxy")(serve(app), *options).url


def test_a_task_with_no_valid_token_gets_401(workspace, url, issuer, effects):
    assert outcome(url, effects, issuer.token()) == "served"
    invalid = [{}, as_user("a.b.c"), as_user("x" * 20_000), {"Authorization": "Basic YTpi"}]
    invalid += [issuer.token(exp=time.time() - 1), issuer.token(exp=None), issuer.token(sub=None)]
    invalid += [
        issuer.token(aud="others"),
        issuer.token(aud=None),
        issuer.token(iss="https://other.test"),
    ]
    invalid += [issuer.token(algorithm="none"), issuer.token(key="k" * 32, algorithm="HS256")]
    invalid += [
        issuer.token(key=Issuer().key),
        [*issuer.token().items(), *issuer.token("bob").items()],
    ]
    for headers in invalid:
        answer = post(url, "touch forged", headers)
        assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer"), headers
    assert not (effects / "forged").exists()
    assert http.post(url + "/echo", content=b"a").content == b"a"
    workspace.halt("*")
    assert (post(url, "touch forged").status_code, refusals(workspace)) == (401, [])


def test_a_halt_of_the_subject_or_of_any_agent_binds(workspace, url, issuer, effects):
    token = issuer.token(azp="client", act={"sub": "last", "act": {"sub": "spiffe://org/first"}})
    for actor in ("human://auth0|ann", "agent://client", "agent://last", "spiffe://org/first"):
        workspace.halt(actor)
        assert [outcome(url, effects, each) for each in (token, issuer.token("bob"))] == [
            "halted",
            "served",
        ]
        workspace.lift(actor)
    assert [each.meta["trust"] for each in refusals(workspace)] == ["authenticated"] + ["token"] * 3
    post(url, "steps a", token, returnImmediately=True)
    assert halt(workspace, "client")["tasks"]["stopped"] == 1
    workspace.halt("*", exempt_agents=["last", "human://bob"])
    for each, expected in ((issuer.token(azp="last"), "halted"), (issuer.token("bob"), "served")):
        assert outcome(url, effects, each) == expected
    assert audit(workspace)["ok"]


def test_a_rotation_is_followed(url, issuer, effects):
    old = issuer.token()
    assert [outcome(url, effects, old) for _ in range(3)] + [issuer.fetches] == ["served"] * 3 + [1]
    issuer.rotate()
    assert outcome(url, effects, issuer.token()) == "served"
    assert post(url, "touch a", old).status_code == 401


def test_keys_from_a_file_and_keys_that_cannot_be_had(workspace, serve, effects, tmp_path):
    from treeship_a2a import JWTCaller

    def serving(jwks):
        app = make_app(effects)
        app.add_middleware(HaltMiddleware, actor=JWTCaller(jwks, **TERMS), strict=False)
        return serve(app)

    issuer, file = Issuer(), tmp_path / "jwks.json"
    file.write_text(json.dumps(issuer.jwks(), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert outcome(serving(file), effects, issuer.token()) == "served"
    assert (
        outcome(serving(f"http://127.0.0.1:{free_port()}"), effects, issuer.token())
        == "unavailable"
    )
    for jwks, more in (
        (tmp_path, {}),
        ("http://issuer.test/jwks", {}),
        (file, {"algorithms": ["HS256"]}),
    ):
        with pytest.raises(TreeshipError):
            JWTCaller(jwks, **TERMS, **more)


def test_keys_that_are_odd_or_slow_to_come(workspace, serve, effects, monkeypatch):
    from treeship_a2a.integrations import jwt_caller

    async def drip():
        for _ in range(100):
            yield b" "
            await asyncio.sleep(0.1)

    def keys(_request):
        if not issuer.fetches:
            issuer.fetches += 1
            return StreamingResponse(drip())
        odd = {"kty": "EC", "crv": "P-9", "x": "a", "y": "b"}
        return JSONResponse({"keys": [odd, *Issuer().jwks()["keys"], *issuer.jwks()["keys"]]})

    monkeypatch.setattr(jwt_caller, "_FETCH_PATIENCE", 0.5)
    issuer, app = Issuer(), make_app(effects)
    caller = jwt_caller.JWTCaller(serve(Starlette(routes=[Route("/", keys)])), **TERMS)
    app.add_middleware(HaltMiddleware, actor=caller)
    claims = {"sub": "a", "iss": TERMS["issuer"], "aud": "agents", "exp": time.time() + 60}
    url, with_no_kid = serve(app), as_user(jwt.encode(claims, issuer.key, "ES256"))
    eventually(lambda: outcome(url, effects, with_no_kid) == "served", 8)
