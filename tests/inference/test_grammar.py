"""Decoding a token at a time, and grammars, with SentencePiece's tokens as well as GPT-2's."""

import json

import jsonschema
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gptclf.errors import InputError
from gptclf.inference.detokenizer import Detokenizer
from gptclf.inference.grammar import MAX_REFERENCE_DEPTH, Grammar, json_grammar
from gptclf.inference.sampling import SampledGeneration, Sampling
from gptclf.model.tokenizer import load_tokenizer
from tests.tokenizer_shapes import SENTENCEPIECE, save_tokenizer


@pytest.fixture(scope="module", params=["gpt2", *SENTENCEPIECE])
def tokenizer(request, tmp_path_factory, tiny):
    if request.param == "gpt2":
        return tiny.tokenizer
    return load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("pieces"), request.param))


@given(tokens=st.lists(st.integers(0, 589), max_size=8), continuing=st.booleans())
def test_a_token_at_a_time_gives_the_text_of_them_all(tokenizer, tokens, continuing):
    detokenizer = Detokenizer(tokenizer, continuing=continuing)
    for count, token in enumerate(tokens, 1):
        detokenizer.add(token, last=count == len(tokens))
    assert detokenizer.text == tokenizer.decode(tokens, continuing=continuing)


def test_random_logits_give_json_that_follows_the_schema(tokenizer):
    text = {"type": "string", "minLength": 2, "maxLength": 5}
    properties = {"the caf\u00e9": text, "tag": {"const": "<b> and </s>\n"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    grammar = Grammar.compile(tokenizer, json_grammar(schema))
    for seed in range(5):
        sampling = Sampling(temperature=1, seed=seed)
        reply = SampledGeneration(
            Detokenizer(tokenizer), [0], 300, sampling, grammar=grammar.copy()
        )
        while not reply.done:
            reply.accept(torch.zeros(1, 600))
        jsonschema.validate(json.loads(reply.text), schema)


def test_the_longest_chain_of_references_that_is_allowed_compiles(tiny):
    def chained(count):
        links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(count)}
        return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"const": 1}}}

    most = (MAX_REFERENCE_DEPTH - 1) // 3
    assert Grammar.compile(tiny.tokenizer, json_grammar(chained(most))).allowed().any()
    with pytest.raises(InputError, match="too many"):
        json_grammar(chained(most + 1))
