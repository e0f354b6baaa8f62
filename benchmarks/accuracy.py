"""`gptclf run` with its defaults, beside full fine-tuning by Hugging Face's Trainer.

python benchmarks/accuracy.py TRAIN TEST [--peer-lr X] [--peer-base ID] [--minilm] [run's options]
"""

import argparse

from commands import gptclf_run, peer

from gptclf.data.reader import read_labelled

MAX_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--peer-lr", help="Without it, the peer is not run.")
    parser.add_argument("--peer-base", default="gpt2")
    parser.add_argument("--minilm", action="store_true", help="Score frozen MiniLM too.")
    given, options = parser.parse_known_args()
    ours = gptclf_run("gptclf", given.train, "--test", given.test, *options)
    test = ours.output["test"]
    for key in ("accuracy", "macro_f1"):
        print("  {} interval: {:.4f} to {:.4f}".format(key, *test[f"{key}_interval"]))
    print(f"  {ours.output['training']['truncated']} texts cut; abstention: {test['abstention']}")
    print(f"  early exits: {ours.output['exits']}")
    if given.minilm:
        from few_labels import Peer

        rows = (read_labelled(file).rows for file in (given.train, given.test))
        print(f"Frozen MiniLM with logistic regression: {Peer(MAX_TOKENS).accuracy(*rows):.4f}")
    if given.peer_lr:
        arguments = given.train, given.test, given.peer_lr, given.peer_base
        theirs = peer("Trainer", "trainer_peer.py", *arguments)
        print(f"gptclf is {theirs.seconds / ours.seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
