"""Tiny tokenizers and chat templates, with the pipelines and the features of real ones."""

import json
from functools import cache

import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from gptclf.data.reader import SAMPLE

SENTENCEPIECE = ["llama2", "mistral", "phi3", "gemma"]
SHAPES = [*SENTENCEPIECE, "unigram", "wordpiece"]

# It allows no system role, and insists that the turns alternate.
ALTERNATING = """{{ bos_token }}{% for m in messages %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
{{ TURN }}{% endfor %}{{ REPLY }}"""
TURNS = {
    "llama2": ("loop.cycle('[INST] ', ' ') + m.content + loop.cycle(' [/INST]', ' </s><s>')", "''"),
    "mistral": ("loop.cycle('[INST]', ' ') + m.content + loop.cycle('[/INST]', eos_token)", "''"),
    "phi3": ("'<|' + m.role + '|>\\n' + m.content + '<|end|>\\n'", "'<|assistant|>\\n'"),
    "gemma": (
        "'<start_of_turn>' + m.role + '\\n' + m.content | trim + '<end_of_turn>\\n'",
        "'<start_of_turn>model\\n'",
    ),
    "unigram": ("m.role + ': ' + m.content + ' \\n<turn> '", "'assistant:'"),
    "wordpiece": ("m.content + sep_token", "mask_token"),
}


def save_tokenizer(folder, shape, **settings):
    """Save one of at most 600 tokens, as transformers does. Gemma's has one more, for images."""
    tokenizer = Tokenizer.from_str(_serialized(shape))
    names = {
        "phi3": {"eos_token": "<|endoftext|>"},
        "wordpiece": {"bos_token": "[CLS]", "eos_token": None, "unk_token": "[UNK]"}
        | {"sep_token": "[SEP]", "mask_token": "[MASK]"},
    }.get(shape, {})
    turn, reply = TURNS[shape]
    template = ALTERNATING.replace("TURN", turn).replace("REPLY", reply)
    usual = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = usual | names | {"chat_template": template} | settings
    if not (folder / "config.json").is_file():
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text('{"model_type": "llama", "vocab_size": 600}')
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings).save_pretrained(
        folder
    )
    return folder


@cache
def _serialized(shape):
    tokenizer = {"unigram": _unigram, "wordpiece": _wordpiece}.get(shape, _sentencepiece)(shape)
    return tokenizer.to_str()


def _trained(model, splitter, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(SAMPLE.read_text("utf-8").splitlines()[:300], trainer)
    return tokenizer


def _sentencepiece(shape):
    """BPE that spells a space as ▁, and an unknown character by its bytes."""
    markers = {
        "mistral": ["[INST]", "[/INST]"],
        "gemma": ["<start_of_turn>", "<end_of_turn>"],
    }.get(shape, [])
    plain = ["\n", "\n\n", "<b>", "▁▁"] if shape == "gemma" else []
    special = ["<unk>", "<s>", "</s>", *markers]
    reserved = [*special, *plain, *(f"<0x{byte:02X}>" for byte in range(256))]
    size = 600 if shape == "gemma" else 590
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=reserved, show_progress=False)
    model = json.loads(_trained(models.BPE(), pre_tokenizers.Metaspace(), trainer).to_str())[
        "model"
    ]
    merges = [*map(tuple, model["merges"]), *([("▁", "▁")] if plain else [])]
    tokenizer = Tokenizer(
        models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    spaces = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if shape == "gemma":
        tokenizer.normalizer = spaces
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        tokenizer.add_special_tokens(["<image_soft_token>"])
    elif shape == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    if shape != "gemma":
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    if shape == "phi3":
        roles = ["<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
        stripping = [AddedToken(role, rstrip=True, normalized=False) for role in roles]
        tokenizer.add_special_tokens(["<|endoftext|>", *stripping])
    else:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    return tokenizer


def _unigram(_):
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.UnigramTrainer(
        vocab_size=590,
        special_tokens=special,
        unk_token="<unk>",
        initial_alphabet=list("</>"),
        show_progress=False,
    )
    splitter = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = _trained(models.Unigram(), splitter, trainer)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens([AddedToken("<turn>", lstrip=True, normalized=False)])
    return tokenizer


def _wordpiece(_):
    special = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=590, special_tokens=special, show_progress=False)
    model = models.WordPiece(unk_token="[UNK]")
    tokenizer = _trained(model, pre_tokenizers.BertPreTokenizer(), trainer)
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer
