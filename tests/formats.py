"""Real models' chat templates on the tiny tokenizer, and a model that is made to say a given reply."""

import copy
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken

from kvcomm.engine.sampler import Sampler
from tests.programs import missing
from tests.support import tiny_model, tokenizer

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": "string"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Rain or not.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
CALLS = [("weather", {"city": "Bern {é}", "days": 2, "zip": "3000"}), ("time", {})]
WHY, TEXT = "bam <tool_call> dam", "Let me look."
_JSON = '{"city": "Bern {é}", "days": 2, "zip": "3000"}'
_PAIRS = [("city", "Bern {é}"), ("days", "2"), ("zip", "3000")]


class Family(NamedTuple):
    """A reply with `WHY`, `TEXT` and `CALLS`, as such a model writes it."""

    reply: str
    controls: str  # special tokens; the first ends the reply
    added: str = ""  # whole tokens that aren't special
    thinks: bool = True
    faithful: bool = True  # its template writes the turn again as it was said


_HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n<tool_call>\n{{"name": "time", "arguments": {{}}}}\n</tool_call>'  # noqa: E501
_XML = (
    "<tool_call>\n<function=weather>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _PAIRS)
    + "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>"
)
_QWEN = "<|im_end|> <|im_start|>", "<think> </think> <tool_call> </tool_call>"
_GLM = "<|observation|> <|assistant|> <|user|> <|system|>", _QWEN[1] + " <arg_key> </arg_key> <arg_value> </arg_value>"
_DEEPSEEK = "<｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜>"
_SEP, _BEGIN, _END, _FIRST, _LAST = (
    f"<｜tool▁{each}｜>" for each in ("sep", "call▁begin", "call▁end", "calls▁begin", "calls▁end")
)
_MARKS = f"<think> </think> {_SEP} {_BEGIN} {_END} {_FIRST} {_LAST}"


def _glm(space):
    pairs = "".join(f"<arg_key>{key}</arg_key>{space}<arg_value>{value}</arg_value>{space}" for key, value in _PAIRS)
    return f"{space}<tool_call>weather{space}{pairs}</tool_call>{space}<tool_call>time{space}</tool_call>"


def _dsml():
    start = '<｜DSML｜ parameter name="{}" string="{}">'
    pairs = "".join(
        f"{start.format(key, str(key != 'days').lower())}{value}</｜DSML｜ parameter>\n" for key, value in _PAIRS
    )
    call = '<｜DSML｜ invoke name="{}">\n{}</｜DSML｜ invoke>'
    calls = call.format("weather", pairs) + "\n" + call.format("time", "\n")
    return f"<｜DSML｜ calls>\n{calls}\n</｜DSML｜ calls>"


FAMILIES = {
    "llama3_1": Family(
        f'{TEXT}\n{{"name": "weather", "parameters": {_JSON}}}; {{"name": "time", "parameters": {{}}}}',
        "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
        thinks=False,
        faithful=False,
    ),
    "qwen2_5": Family(f"{TEXT}\n{_HERMES}", *_QWEN, thinks=False),
    "qwen3": Family(f"<think>\n{WHY}\n</think>\n\n{TEXT}\n{_HERMES}", *_QWEN),
    "qwen3_coder": Family(f"{TEXT}\n\n{_XML}", *_QWEN, thinks=False),
    "qwen3_5_think": Family(f"{WHY}\n</think>\n\n{TEXT}\n\n{_XML}", *_QWEN),
    "qwen3_6": Family(f"{WHY}\n</think>\n\n{TEXT}\n\n{_XML}", *_QWEN),
    "nemotron_3_nano": Family(f"{WHY}\n</think>\n{TEXT}\n{_XML}\n", *_QWEN),
    "mistral_medium_3_5": Family(
        f"[THINK]{WHY}[/THINK]{TEXT}[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]time[ARGS]{{}}",
        "</s> [INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    ),
    "gemma3": Family(
        f"{TEXT}\n" + _HERMES.replace(">\n{", ">{").replace("}\n<", "}<"), "<end_of_turn> <start_of_turn>", thinks=False
    ),
    "gemma4": Family(
        f'<|channel>thought\n{WHY}\n<channel|>{TEXT}<|tool_call>call:weather{{city:<|"|>Bern {{é}}<|"|>,days:2,'
        'zip:<|"|>3000<|"|>}<tool_call|><|tool_call>call:time{}<tool_call|>',
        '<|tool_response> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        faithful=False,
    ),
    "glm4moe": Family(f"\n<think>{WHY}</think>\n{TEXT}{_glm(chr(10))}", *_GLM),
    "glm4_7": Family(f"{WHY}</think>{TEXT}{_glm('')}", *_GLM),
    "deepseekv3": Family(
        f"{WHY}</think>{TEXT}{_FIRST}{_BEGIN}function{_SEP}weather\n```json\n{_JSON}\n```{_END}\n"
        f"{_BEGIN}function{_SEP}time\n```json\n{{}}\n```{_END}{_LAST}",
        _DEEPSEEK,
        _MARKS,
        faithful=False,
    ),
    "deepseekv3_v6": Family(
        f"{TEXT}{_FIRST}{_BEGIN}weather{_SEP}{_JSON}{_END}{_BEGIN}time{_SEP}{{}}{_END}{_LAST}",
        _DEEPSEEK,
        _MARKS,
        thinks=False,
    ),
    "deepseekv4_1_flash": Family(f"{WHY}</think>{TEXT}\n\n{_dsml()}", _DEEPSEEK, "<think> </think> ｜DSML｜"),
    "gptoss": Family(
        f"<|channel|>analysis<|message|>{WHY}<|end|><|start|>assistant<|channel|>commentary<|message|>{TEXT}<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}<|end|>"
        "<|start|>assistant to=functions.time<|channel|>commentary json<|message|>{}",
        "<|call|> <|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        faithful=False,
    ),
}


def real_templates():
    folder = Path(sys.prefix, "templates/trl/chat_templates")
    return folder if folder.is_dir() else missing("real chat templates; `make test` gets them")


@cache
def family_tokenizer(name):
    own, family = copy.deepcopy(tokenizer()), FAMILIES[name]
    own.add_tokens([AddedToken(each, special=True) for each in family.controls.split()], special_tokens=True)
    own.add_tokens([AddedToken(each, normalized=False) for each in family.added.split()])
    own.chat_template = (real_templates() / f"{name}.jinja").read_text("utf-8")
    own.bos_token, own.eos_token = "<|im_start|>", family.controls.split()[0]
    return own


def family_chat(make_llm, name, **options):
    own = family_tokenizer(name)
    model = tiny_model(
        vocab_size=len(own) + 5, eos_token_id=own.eos_token_id, max_position_embeddings=8192, num_hidden_layers=1
    )
    return make_llm(model, tokenizer=own, policy="prefix", **options)


def make_say(monkeypatch, tokens):
    """Each reply leans to `tokens` so strongly that only a grammar keeps it from them."""

    def bias(sampler, seen, drafted):
        return dict.fromkeys(tokens[sampler._counts.total() + len(drafted) :][:1] or tokens[-1:], 1000.0)

    monkeypatch.setattr(Sampler, "bias", bias)


def calls_of(reply):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in reply.tool_calls]
