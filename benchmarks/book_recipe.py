"""The peer: the recipe of Raschka's *Build a Large Language Model (From Scratch)*, chapter 6.

GPT-2 in fp32 with a new head on the last token. The last block, the final norm and the head are
trained for 5 epochs by AdamW (lr 5e-5, weight decay 0.1), in batches of 8 that are all padded to
the longest training text. The book's evaluations during training are left out, in its favour.
"""

import csv
import json
import sys
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer


def main(folder: Path) -> None:
    torch.manual_seed(123)
    tokenizer = AutoTokenizer.from_pretrained("gpt2", pad_token="<|endoftext|>")

    def load(name: str, length: int | None = None) -> tuple[Tensor, Tensor]:
        with (folder / name).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        tokens = tokenizer(
            [row["text"] for row in rows],
            padding="max_length" if length else "longest",
            truncation=True,
            max_length=length,
            return_tensors="pt",
        )["input_ids"]
        return tokens, torch.tensor([int(row["label"] == "spam") for row in rows])

    tokens, labels = load("train.csv")
    body = AutoModel.from_pretrained("gpt2").requires_grad_(False).eval()  # eval: no dropout
    head = torch.nn.Linear(body.config.n_embd, 2)
    trained = torch.nn.ModuleList([body.h[-1], body.ln_f, head]).requires_grad_(True)
    optimizer = torch.optim.AdamW(trained.parameters(), lr=5e-5, weight_decay=0.1)

    def logits(batch: Tensor) -> Tensor:
        result: Tensor = head(body(batch, use_cache=False).last_hidden_state[:, -1])
        return result

    for _ in range(5):
        for batch in torch.randperm(len(tokens))[: len(tokens) // 8 * 8].split(8):
            torch.nn.functional.cross_entropy(logits(tokens[batch]), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()

    tokens, labels = load("test.csv", tokens.shape[1])
    with torch.no_grad():
        guesses = torch.cat([logits(batch).argmax(1) for batch in tokens.split(8)])
    print(json.dumps({"test": {"accuracy": (guesses == labels).double().mean().item()}}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
