"""Writes the files beside it, and in answers.json what kvcomm says after opening each.

It was run once, with commit 67c3e67 on the PYTHONPATH. tests/test_released_data.py asks today's code the same.
"""

import io
import json
import shutil
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open

from kvcomm import KVCommConfig, LLMChat
from kvcomm.policies import Anchor, Learned, QCFuse
from kvcomm_agents import Results, sweep
from kvcomm_agents.cli import main
from tests.support import chat, sample_model, team_request, text, tokenizer, train

HERE = Path(__file__).resolve().parent
SALTS, DOCUMENT, PASSAGE = ("", "tenant"), text("document", 140), text("passage", 140)
# That budget is tight enough for the audits on file to decide how much is recomputed.
POLICIES = {"learned": Learned(max_kl=0.003), "anchor": Anchor(threshold=1), "qcfuse": QCFuse()}
STORED = {"store": "store", "store_timeout": 60}
COUNTS = ("agent", "policy", "prompt_tokens", "exact_tokens", "reused_tokens", "computed_tokens")


def open_chat(**config):
    return LLMChat(sample_model(), tokenizer(), config=config)


def teach(llm, salt, calls):
    train(llm, [(salt, call) for call in range(calls)], policy=Learned(max_kl=100), salt=salt)
    for at, name in enumerate(["anchor"] * 3 + ["qcfuse"] * 3):
        team_request(llm, (salt, name, at), words=24, policy=POLICIES[name], salt=salt)


def run_sweep(llm):
    Path("questions.jsonl").write_text("\n".join(json.dumps({"question": text(n), "answer": "bam"}) for n in range(2)))
    policies = ["prefix", Learned(max_kl=0.5), QCFuse(ratio=0.2)]
    team = {"topology": "chain", "max_new_tokens": 3, "agents": [{"name": "first", "system": "bam"}, {"name": "last"}]}
    return sweep(llm, {"own": "questions.jsonl"}, policies, team=team, out="results.jsonl", progress=False)


def write():
    with open_chat() as llm:
        for calls, salt in enumerate(SALTS, 3):
            teach(llm, salt, calls)
        llm.engine.save(HERE / "state.safetensors")
    with open_chat(**STORED) as llm:
        teach(llm, "tenant", 3)
        llm.prefill(chat(1, PASSAGE), agent="first", policy="rotate", salt="tenant")
        llm.preload([DOCUMENT])
        llm.cache.pin(DOCUMENT)
    shutil.make_archive(str(HERE / "store"), "gztar", base_dir="store")
    with open_chat() as llm:
        shutil.copy(run_sweep(llm).path, HERE)


def pick(thing, *names):
    return {name: getattr(thing, name) for name in names}


def served(prefill):
    spans = [
        " ".join(map(str, pick(span, "start", "end", "kind", "slot", "producer").values()))
        for span in prefill.report.spans
    ]
    return {**pick(prefill.report, *COUNTS), "spans": spans, "logits": prefill.logits[:240:10].tolist()}


def knowledge(llm):
    anchors = [
        {**pick(route, "salt", "slot", "producer", "reader"), "anchors": [[len(each), each.uses] for each in kept]}
        for route, kept in llm.engine.anchors.items()
    ]
    routes = sorted(llm.engine.stats()["routes"], key=lambda route: (route["salt"], route["slot"]))
    llm.engine.save("saved")  # no call shows the calibration of a model that has only two layers to choose from
    with safe_open("saved", "pt") as file:
        index = json.loads(file.metadata()["index"])
    in_format_3 = {each["salt"]: each["fields"] for each in index.get("states", ()) if each["kind"] == "qcfuse"}
    calibrations = index.get("calibrations", in_format_3)
    return {"routes": routes, "anchors": sorted(anchors, key=str), "calibrations": calibrations}


def reusing_call(llm, policy, salt):
    team_request(llm, "opening", words=5, policy="prefix", salt=salt)  # so that the template's text is stored
    return served(
        team_request(llm, "new", words=24 if policy == "anchor" else 80, policy=POLICIES[policy], salt=salt)[1]
    )


def ask_state(policy=None, salt=None):
    with open_chat() as llm:
        llm.engine.load(HERE / "state.safetensors")
        return reusing_call(llm, policy, salt) if policy else knowledge(llm)


def ask_store(policy=None):
    shutil.unpack_archive(HERE / "store.tar.gz", filter="data")
    with open_chat(**STORED) as llm:
        if policy:
            return reusing_call(llm, policy, "tenant")
        held = [llm.cache.lookup(DOCUMENT), llm.cache.lookup(chat(1, PASSAGE), salt="tenant")]
        return knowledge(llm) | {
            "damaged": llm.cache.verify(),
            "held": [pick(each.tiers["disk"], "prefix_tokens", "passage_tokens", "pinned") for each in held],
            "prefix": served(llm.prefill(chat(1, PASSAGE), policy="prefix", salt="tenant")),
            "passage": served(llm.prefill(chat(2, PASSAGE), policy="rotate", salt="tenant")),
            "other salt": served(llm.prefill(chat(2, PASSAGE), policy="rotate")),
            "document": served(llm.prefill(chat(3, DOCUMENT, "bam?"), policy="qcfuse")),
        }


def ask_results():
    lines = (HERE / "results.jsonl").read_bytes().splitlines(keepends=True)
    Path("results.jsonl").write_bytes(b"".join(lines[:-1]))
    with open_chat() as llm:
        resumed = [f"{row['number']} {row['policy']} {row['error']}" for row in run_sweep(llm)]
    results = Results(HERE / "results.jsonl")
    return {"last row": list(results)[-1], "summary": results.summary(), "resumed": resumed}


def ask_engine_yaml():
    config = KVCommConfig.from_yaml(HERE / "engine.yaml")
    return pick(config, "memory", "store", "store_timeout", "transfer", "transfer_timeout", "compile")


def ask_team_yaml():
    sample_model().save_pretrained("model")
    tokenizer().save_pretrained("model")
    with redirect_stdout(io.StringIO()) as out:
        status = main(["run", str(HERE / "team.yaml"), "--question", text("question"), "--device-map", "cpu", "--json"])
    row = json.loads(out.getvalue())
    calls = [{name: call[name] for name in (*COUNTS, "text")} for call in row["calls"]]
    return {"status": status, "answer": row["answer"], "calls": calls}


QUESTIONS = {
    "state": (ask_state,),
    **{f"state {policy} {salt}".strip(): (ask_state, policy, salt) for policy in POLICIES for salt in SALTS},
    "store": (ask_store,),
    **{f"store {policy}": (ask_store, policy) for policy in POLICIES},
    "results": (ask_results,),
    "engine.yaml": (ask_engine_yaml,),
    "team.yaml": (ask_team_yaml,),
}


def in_empty_folder(function, *arguments):
    with TemporaryDirectory() as folder, chdir(folder):
        return json.loads(json.dumps(function(*arguments)))


if __name__ == "__main__":
    in_empty_folder(write)
    answers = {name: in_empty_folder(*question) for name, question in QUESTIONS.items()}
    (HERE / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
