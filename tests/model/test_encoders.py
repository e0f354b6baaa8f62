import json
import random
import shlex
import shutil

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from gptclf.errors import InputError
from gptclf.model.hub import _download
from gptclf.model.tokenizer import load_tokenizer
from gptclf.records.classifier import Tokenization
from gptclf.records.data import join_fields
from tests.tokenizer_shapes import SENTENCEPIECE, SHAPES, save_tokenizer

TEXTS = st.lists(st.sampled_from([*"ab \n\té▁日😀", "  ", "the", " you", "<b>"])).map("".join)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {shape: save_tokenizer(tmp_path_factory.mktemp(shape), shape) for shape in SHAPES}


@pytest.fixture(scope="module")
def loaded(folders):
    return {shape: load_tokenizer(folder) for shape, folder in folders.items()}


@pytest.fixture(scope="module", params=SHAPES)
def both(request, folders, loaded):
    file = folders[request.param] / "tokenizer.json"
    return loaded[request.param], tokenizers.Tokenizer.from_file(str(file))


@pytest.fixture(scope="module", params=SENTENCEPIECE)
def pieces(request, loaded):
    return loaded[request.param]


@given(text=TEXTS)
def test_ids_and_text_are_the_librarys(both, text):
    ours, theirs = both
    tokens = theirs.encode(text, add_special_tokens=False).ids
    assert ours.encode(text) == tokens
    assert ours.decode([ours.start, *tokens]) == theirs.decode(tokens)
    assert ours.opening == theirs.encode(text).ids[: len(ours.opening)]


@given(text=TEXTS.filter(lambda text: "▁" not in text))
@example(text=" the\n😀")
def test_a_text_inside_another_keeps_its_exact_bytes(pieces, text):
    tokens = pieces.encode(text, "text")
    assert b"".join(map(pieces.bytes_of, tokens)) == text.encode()
    assert pieces.decode(tokens, continuing=True) == text


def test_bytes_are_exact_in_every_family_and_special_tokens_are_spelled(family):
    tokenizer, text = family.base.tokenizer, " naïve 日本\n😀"
    tokens, (spelling, token) = tokenizer.encode(text, "text"), min(tokenizer.special.items())
    assert b"".join(map(tokenizer.bytes_of, [*tokens, token, 10**6])) == (text + spelling).encode()
    assert tokenizer.decode([*tokens, token], continuing=True, special=True) == text + spelling
    assert tokenizer.decode([*tokens, token], continuing=True) == text
    rebuilt = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    assert rebuilt.encode(text, add_special_tokens=False).ids == tokenizer.encode(text)
    assert rebuilt.token_to_id(spelling) == token


def test_a_word_that_continues_a_text_has_its_space(both):
    tokens = both[0].encode(" you said", "text")
    assert both[0].decode(tokens, continuing=True) == " you said"
    assert b"".join(map(both[0].bytes_of, tokens)) == b" you said"


def test_half_a_character_does_not_spoil_the_newline_before_it(pieces):
    tokens = pieces.encode("you\n😀")[:-1]
    assert pieces.decode(tokens) == "you\n\ufffd"


def test_no_typed_text_becomes_a_special_token(both):
    ours, theirs = both
    unknown = theirs.encode("\U0010ffff", add_special_tokens=False).ids
    for spelling in ours.special:
        found = set(ours.encode(f"a{spelling} {spelling}")) & set(ours.special.values())
        assert found <= set(unknown)


def test_a_unigram_model_keeps_the_text_of_a_typed_special_token(loaded):
    assert loaded["unigram"].decode(loaded["unigram"].encode("the</s>")) == "the</s>"


def test_texts_start_and_replies_end_as_each_family_expects(loaded):
    found = {
        shape: [one.decode([token], special=True) for token in (one.start, *one.ends)]
        for shape, one in loaded.items()
    }
    assert found["llama2"] == found["mistral"] == found["unigram"] == ["<s>", "</s>"]
    assert found["phi3"] == ["<s>", "<|endoftext|>", "<|end|>"]
    assert found["gemma"] == ["<s>", "</s>", "<end_of_turn>"]
    assert found["wordpiece"] == ["[CLS]", "[SEP]"]
    assert loaded["wordpiece"].newline == loaded["wordpiece"].start


def test_an_image_token_that_the_model_lacks_does_not_count(folders, loaded):
    assert '"id": 600' in (folders["gemma"] / "tokenizer.json").read_text("utf-8")
    assert loaded["gemma"].size == 600


def test_a_classifier_reads_no_space_but_its_own_prefix(pieces):
    assert pieces.bytes_of(pieces.newline) == b"\n"
    encoding = Tokenization(start_token=pieces.start, max_tokens=20, keep_empty_fields=True)
    for first in ("you", "you " * 99):
        tokens = encoding.encode(pieces, join_fields([first, "to"])).tokens
        text = pieces.decode(tokens, continuing=True)
        assert (text[:4], text.split("\n")[1]) == (" you", "to")
        assert tokens[1] == pieces.encode("to you")[-1]


def test_the_start_of_a_text_has_the_tokens_that_the_whole_gives(pieces):
    ours, pick = pieces, random.Random(0)
    units = [" responsibilities", " ", "\n", "-", "0", "the", "─", "привет ", "<b>"]
    for _ in range(50):
        text = "".join(pick.choice(units) * pick.choice([1, 3, 200]) for _ in range(8))
        tokens, most = ours.encode(text), pick.choice([0, 1, 20, 256])
        assert ours.encode_start(text, most) == (tokens[:most], len(tokens) > most)


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["model"].update(byte_fallback=False),
        lambda content: content["model"].update(fuse_unk=False),
        lambda content: content["decoder"]["decoders"].pop(),
        lambda content: content["normalizer"]["normalizers"].pop(0),
        lambda content: content["added_tokens"][-1].update(rstrip=False),
    ],
)
def test_the_hash_covers_every_rule_and_not_how_it_was_saved(folders, loaded, tmp_path, change):
    file = shutil.copytree(folders["phi3"], tmp_path / "base") / "tokenizer.json"
    content = json.loads(file.read_bytes())
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    file.write_text(json.dumps(content))
    assert load_tokenizer(file.parent).hash == loaded["phi3"].hash
    change(content)
    file.write_text(json.dumps(content))
    assert load_tokenizer(file.parent).hash != loaded["phi3"].hash


def test_the_hashes_that_stores_hold_do_not_change(gpt2_folder, smollm_folder):
    assert load_tokenizer(gpt2_folder).hash[:16] == "dd1df6fa6e0cfdc3"
    assert load_tokenizer(smollm_folder).hash[:16] == "d49a12f1fced4f4f"


def test_a_folder_with_only_a_sentencepiece_model_gets_the_command_that_converts_it(tmp_path):
    (folder := tmp_path / "my base").mkdir()
    (folder / "tokenizer.model").touch()
    with pytest.raises(InputError, match=r"no tokenizer\.json") as refusal:
        load_tokenizer(folder)
    *_, script, argument = shlex.split(str(refusal.value).rpartition(": ")[2])
    assert ("save_pretrained" in script, argument) == (True, str(folder))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_real_unigram_and_wordpiece_tokenizers(name):
    files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    folder = _download(name, None, files)
    ours = load_tokenizer(folder)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = "Naïve  cafés don't\nopen at 10:30, 日本"
    tokens = theirs.encode(text, add_special_tokens=False).ids
    assert ours.encode(text) == ours.encode(f" {text}", "text") == tokens
    assert ours.decode(tokens) == theirs.decode(tokens)
    assert set(ours.ends).isdisjoint(ours.encode("a</s> [SEP]"))
