import json
import shutil

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gptclf.errors import InputError
from gptclf.model.encoding import Encoding
from gptclf.model.tokenizer import load_tokenizer

AWKWARD = [
    "naïve café, nai\u0308ve cafe\u0301",
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽",
    "日本語のテキスト、한국어, ภาษาไทย, हिन्दी",
    "\u202bשלום مرحبا\u202c",
    "a\u00a0b\u2003c\u200bd\ufeff\u0085\u2028e\x1c\x1f",
    "  two  spaces\t\ttabs\r\n\r\n\n trailing   ",
    "I'M, i'm, they’ll, 'll 's'S",
    "½ ² ١٢٣ 1234567890 Ⅷ",
    "\x00\x7f\u00ad\ufffd\U0010ffff",
]


@pytest.fixture(scope="module")
def reference(gpt2_folder):
    return AutoTokenizer.from_pretrained(gpt2_folder)


@pytest.mark.parametrize("text", AWKWARD)
def test_ids_match_transformers_on_awkward_text(gpt2, reference, text):
    tokens = gpt2.base.tokenizer.encode(text)
    assert tokens == reference.encode(text)
    assert gpt2.base.tokenizer.decode(tokens) == text


# Below U+3000, so that the two libraries' Unicode versions agree on what a letter is.
@given(st.text(st.characters(max_codepoint=0x2FFF, exclude_categories=["Cn", "Cs"])))
def test_ids_match_transformers_on_any_text(gpt2, reference, text):
    assert gpt2.base.tokenizer.encode(text) == reference.encode(text)


@given(st.text("abcdeilnorstuy .\n'é"))
@example("Call now to claim your free prize tonight")
def test_ids_match_where_they_are_not_in_merge_order(tiny, tiny_folder, text):
    theirs = tokenizers.Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    assert tiny.tokenizer.encode(text) == theirs.encode(text).ids


def test_typed_end_of_text_is_plain_text(gpt2):
    tokenizer = gpt2.base.tokenizer
    assert tokenizer.encode("<|endoftext|>") == [27, 91, 437, 1659, 5239, 91, 29]
    encoded = Encoding(start_token=50256, max_tokens=50).encode(tokenizer, "a<|endoftext|>b")
    assert 50256 not in encoded.tokens[1:]


def test_vocab_and_merges_files_give_the_same_tokenizer(gpt2, gpt2_folder, tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(gpt2_folder / name, tmp_path)
    assert load_tokenizer(tmp_path).hash == gpt2.base.tokenizer.hash


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": {"type": "Whitespace"}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}},
        {"added_tokens": [{"id": 600, "content": "word", "special": False}]},
    ],
)
def test_another_kind_of_tokenizer_is_refused_by_name(tiny_folder, tmp_path, change):
    content = json.loads((tiny_folder / "tokenizer.json").read_bytes()) | change
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=next(iter(change))):
        load_tokenizer(tmp_path)


def test_a_long_text_keeps_its_start_and_says_so(tiny):
    text = "see you at the station " * 1000
    tokens = tiny.tokenizer.encode(" " + text.strip())
    for limit, truncated in (10, True), (len(tokens) - 1, True), (len(tokens), False):
        encoded = Encoding(start_token=0, max_tokens=limit).encode(tiny.tokenizer, text)
        assert (encoded.tokens, encoded.truncated) == ([0, *tokens[:limit]], truncated)


def test_how_a_text_was_saved_does_not_change_its_tokens(tiny):
    encoding = Encoding(start_token=0, max_tokens=50)
    forms = [" cafe\u0301\r\nnow\n", "café\nnow", "café\rnow"]
    assert len({tuple(encoding.encode(tiny.tokenizer, text).tokens) for text in forms}) == 1
