"""`tokenizer_of` gives the ids that a model was trained on."""

import json

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from helpers.checkpoints.pretrained import tokenizer_of

SMOLLM2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
TEXTS = ["Totals:\n\n1. apples   12", "x = [\n    42,\n]", "No digits here. ", "a </s> b"]
VOCABULARY = {"<|endoftext|>": 0, "Ġ": 1, "1": 2, "2": 3, "a": 4, "A": 5, "12": 6, "Ġa": 7}
MERGES = [("1", "2"), ("Ġ", "a")]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


def save(folder, pre_tokenizer=BYTES, normalizer=None, **config):
    """A tiny tokenizer whose config names GPT-2's class."""
    saved = Tokenizer(models.BPE(VOCABULARY, MERGES))
    saved.pre_tokenizer, saved.normalizer = pre_tokenizer, normalizer
    saved.save(str(folder / "tokenizer.json"))
    config["tokenizer_class"] = "GPT2Tokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return saved


def test_smollm2_splits_as_its_file_says_and_keeps_its_chat_template():
    saved = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    tokenizer = tokenizer_of(SMOLLM2)
    assert tokenizer(TEXTS).input_ids == [saved.encode(text).ids for text in TEXTS]
    assert tokenizer.tokenize("\n\n1") == ["ĊĊ", "1"]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert chat.endswith("user\nHi<|im_end|>\n")


def test_t5_keeps_its_class_which_agrees_with_sentencepiece_where_its_file_does_not():
    import sentencepiece

    trained = sentencepiece.SentencePieceProcessor(hf_hub_download(T5, "spiece.model"))
    saved = Tokenizer.from_file(hf_hub_download(T5, "tokenizer.json"))
    text = "A space at the end. "
    assert tokenizer_of(T5).encode(text, add_special_tokens=False) == trained.encode(text)
    assert saved.encode(text, add_special_tokens=False).ids != trained.encode(text)


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES])},
        {
            "pre_tokenizer": pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex("."), "isolated"), BYTES]
            )
        },
        {"normalizer": normalizers.Lowercase()},
    ],
    ids=["digits", "pattern", "normalizer"],
)
def test_a_folder_gets_its_files_steps_back(tmp_path, parts):
    saved, text = save(tmp_path, **parts), "12 A a"
    plain = Tokenizer(models.BPE(VOCABULARY, MERGES))
    plain.pre_tokenizer = BYTES
    assert tokenizer_of(str(tmp_path)).encode(text) == saved.encode(text).ids
    assert saved.encode(text).ids != plain.encode(text).ids


def test_gpt2s_own_rule_keeps_the_configs_prefix_space_and_the_classs_special_tokens(tmp_path):
    save(tmp_path, add_prefix_space=True)
    tokenizer = tokenizer_of(str(tmp_path))
    assert (
        tokenizer.tokenize("a") == AutoTokenizer.from_pretrained(tmp_path).tokenize("a") == ["Ġa"]
    )
    assert tokenizer.eos_token_id == 0


def test_a_folder_with_no_tokenizer_json_still_loads(tmp_path):
    save(tmp_path).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert tokenizer_of(str(tmp_path)).tokenize("12 a") == ["12", "Ġa"]
