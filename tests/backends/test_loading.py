import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kvcomm import ConfigError, LLMChat, ModelError
from kvcomm_agents.bench.random_model import RandomSource
from tests.support import chat, logit_error, text, tiny_model, tokenizer


def test_chats_that_name_a_model_share_it_until_the_last_is_closed(model_folder):
    first, second = LLMChat(model_folder), LLMChat(Path(model_folder))
    with LLMChat(model_folder, dtype="bfloat16") as other:
        assert first.model is second.model is not other.model
        assert first.engine is second.engine is not other.engine
        assert other.model.dtype == torch.bfloat16
    first.close()
    assert second.prefill(chat(1, "bam")).report.prompt_tokens
    second.close()
    with LLMChat(model_folder) as third:
        assert third.model is not first.model


def test_remote_code_runs_only_on_request(model_folder, tmp_path):
    folder = Path(shutil.copytree(model_folder, tmp_path / "model"))
    trace = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(trace)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="trust_remote_code"):
        LLMChat(folder)
    assert not trace.exists()
    with LLMChat(folder, trust_remote_code=True):
        assert trace.exists()


def test_a_model_that_cannot_load_is_one_line_with_its_name(tmp_path):
    for name in (str(tmp_path), str(tmp_path / "missing")):
        with pytest.raises(ModelError, match=name) as raised:
            LLMChat(name)
        assert "\n" not in str(raised.value)


def test_wrong_arguments_are_named(model_folder):
    for arguments, options, cause in [
        ((model_folder,), {"dtype": "int4"}, "unknown dtype"),
        ((model_folder,), {"policy": "best"}, "unknown policy"),
        ((tiny_model(),), {}, "needs its tokenizer"),
        ((tiny_model(), tokenizer()), {"dtype": "float16"}, "this one is loaded"),
        ((42,), {}, "hub id"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            LLMChat(*arguments, **options)


def test_the_8b_shape_has_llama_3_1s_parameter_count():
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(RandomSource("8B", "").config()).num_parameters() == 8_030_261_248


def test_a_checkpoint_that_lacks_weights_is_refused(model_folder, tmp_path):
    folder = Path(shutil.copytree(model_folder, tmp_path / "model"))
    weights = load_file(folder / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if ".layers.2." not in name}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks 9 weights, such as model\.layers\.2"):
        LLMChat(folder)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma3_text"])
def test_a_model_without_its_tokenizer_is_refused(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="no tokenizer files"):
        LLMChat(tmp_path)


def test_a_model_with_an_image_encoder_loads_by_name_and_moves_its_kv(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=tiny_model("mistral").config.to_dict(),
        vision_config={"model_type": "pixtral", **vision},
        image_token_index=700,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with LLMChat(tmp_path) as llm:
        llm.prefill(chat(1, text("A")))
        assert logit_error(llm, chat(2, text("A")), policy="rotate") > 1e-4
        assert logit_error(llm, chat(3, text("A")), policy={"name": "cacheblend", "ratio": 1}) < 1e-4


def test_a_named_model_whose_chats_were_dropped_takes_new_settings_and_keeps_its_weights(model_folder):
    model = LLMChat(model_folder).model
    with LLMChat(model_folder, config={"memory": "1MB"}) as llm:
        assert (llm.model, llm.engine.stats()["memory"]) == (model, 10**6)
