import openai
import pytest

from kvcomm.serve.access import tenant_of
from tests.support import chat, text

A = text("A", 150)
KEYS = {"api_keys": ("ann", "bob"), "admin_keys": ("root",)}


def cached(served, key, system=1, **options):
    extra = {"policy": "rotate", "cache_salt": options.pop("cache_salt", None)}
    return served.create(chat(system, A), key, extra_body=extra, **options).usage.prompt_tokens_details.cached_tokens


def control(served, action, key="root", **body):
    return served.http.post(f"/cache/{action}", json=body, headers={"Authorization": f"Bearer {key}"})


def test_one_tenants_text_never_shows_in_anothers_cached_tokens(serve, make_llm, tmp_path):
    served = serve(make_llm(config={"store": tmp_path}), **KEYS)
    assert [cached(served, "ann", system) > 140 for system in (1, 1, 2)] == [False, True, True]
    served.llm.engine.drain()
    salts = [None, "ann", tenant_of("ann"), f"{tenant_of('ann')}:", "\0"]
    assert [cached(served, "bob", cache_salt=salt) for salt in salts] == [0] * len(salts)
    assert cached(served, "root") == 0
    served.llm.engine.drain()
    assert not any(b'"ann' in path.read_bytes() for path in tmp_path.rglob("*.safetensors"))


def test_a_named_request_shares_a_prompt_that_is_still_decoding_with_its_own_tenant_alone(serve):
    served, named = serve(**KEYS), {"extra_headers": {"X-KVComm-Request": "r1"}}
    with served.create(chat(1, A), "ann", stream=True, max_tokens=1800, **named):
        assert cached(served, "bob", 2, **named) == 0
        assert cached(served, "ann", 3, cache_salt="other", **named) == 0
        assert cached(served, "ann", 2, **named) > 140
    served.wait_until_idle()
    assert cached(served, "ann", 4) > 140


def test_steady_traffic_under_one_request_name_still_commits(served):
    named = {"extra_headers": {"X-KVComm-Request": "always"}}
    with served.create(chat(2, "bam"), stream=True, max_tokens=1800, **named):
        for _ in range(15):
            served.create(chat(2, "dam"), max_tokens=1, **named)
        cached(served, "any", **named)
        assert cached(served, "any", 3) > 140


def test_keys_are_needed_and_only_an_admins_controls_the_cache(serve):
    served = serve(**KEYS)
    for call in (lambda: served.create(chat(1, A), "eve"), served.client("an").models.list):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert served.http.post("/chat/completions", content=b"{").status_code == 401
    for action in ("lookup", "load", "pin", "unpin", "move", "evict", "clear", "verify"):
        assert [control(served, action, key, text=A).status_code for key in ("eve", "ann")] == [401, 403]
    assert [
        served.http.get("/cache/stats", headers={"Authorization": f"bearer {key}"}).status_code
        for key in ("bob", "root")
    ] == [403, 200]

    cached(served, "ann")
    cached(served, "bob")
    assert control(served, "lookup", text=A).json()["tiers"]["engine"]["passage_tokens"] == 0
    assert control(served, "evict", messages=chat(1, A), tenant="ann").json()["changed"] > 0
    assert [cached(served, key) > 140 for key in ("ann", "bob")] == [False, True]
    assert control(served, "lookup", text=A, tenant="eve").json()["error"]["param"] == "tenant"


def test_the_cache_routes(serve, make_llm, tmp_path):
    served = serve(make_llm(config={"store": ["memory", tmp_path]}))
    cached(served, "any", cache_salt="s")

    def held(action, **body):
        tiers = control(served, action, messages=chat(1, A), cache_salt="s", **body).json()["tiers"]
        return [name + "*" * tier["pinned"] for name, tier in tiers.items() if tier["prefix_tokens"] > 140]

    assert held("lookup", model="tiny") == ["engine", "memory", "disk"]
    assert held("move", to="disk") == ["engine", "disk"]
    assert held("pin", tier="disk") == ["engine", "disk*"]
    assert held("evict") == ["disk*"]
    assert held("load") == ["engine", "disk*"]
    assert held("unpin") == ["engine", "disk"]
    assert control(served, "verify").json() == {"damaged": []}
    assert [tier["bytes"] for tier in control(served, "clear").json()["tiers"]] == [0, 0, 0]
    assert [tier["name"] for tier in served.http.get("/cache/stats").json()["tiers"]] == ["engine", "memory", "disk"]
    for action, body, status in [
        ("lookup", {}, 400),
        ("lookup", {"text": A, "force": True}, 400),
        ("lookup", {"token_ids": [0] * 1_000_001}, 400),
        ("lookup", {"token_ids": ["1"]}, 400),
        ("move", {"text": A}, 400),
        ("clear", {"text": A}, 400),
        ("lookup", {"text": A, "model": "other"}, 503),
        ("close", {"text": A}, 404),
    ]:
        assert control(served, action, **body).status_code == status


def test_without_keys_a_page_from_another_site_is_refused(served):
    for origin in ("https://example.com", "http://[", "null"):
        assert served.http.post("/cache/clear", headers={"Origin": origin}).status_code == 403
    assert served.http.post("/cache/clear").status_code == 200
