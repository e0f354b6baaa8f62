"""lm-eval must score the base through the server as it does through transformers."""

import json

import pytest

pytestmark = pytest.mark.cluster

# Written by a model. The first choice is the right one.
QUESTIONS = {
    "What is the capital of Italy?": ["Rome", "Milan", "Madrid"],
    "Which planet is closest to the Sun?": ["Mercury", "Venus", "Mars"],
    "How many legs does a spider have?": ["8", "6", "10"],
    "What do bees make?": ["Honey", "Milk", "Silk"],
    "What is 7 times 8?": ["56", "54", "64"],
    "Which gas do plants take in to grow?": ["Carbon dioxide", "Oxygen", "Helium"],
    "What is the opposite of cold?": ["Hot", "Wet", "Dark"],
    "What is the largest city in Brazil?": ["S\u00e3o Paulo", "Rio de Janeiro", "Bras\u00edlia"],
    "Which metal is liquid in a warm room?": ["Mercury", "Iron", "Copper"],
    "Which day comes after Friday?": ["Saturday", "Thursday", "Monday"],
    "What is the capital of Japan?": ["Tokyo", "\u4eac\u90fd", "Osaka"],
    "How many sides does a hexagon have?": ["6", "5", "8"],
}
EXAMPLE = "Question: What is the capital of Spain?\nAnswer: Madrid\n"
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
    "generate_until": {
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": ["\n", ".", ",", ";", "?"], "max_gen_toks": 12},
    },
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{question}} {{choices[0]}}"},
}


def test_scores_equal_those_of_its_own_transformers_backend(url, model, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    rows = [json.dumps({"question": one, "choices": own}) for one, own in QUESTIONS.items()]
    (data := tmp_path / "questions.jsonl").write_text("\n".join(rows))
    for kind, own in TASKS.items():
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "test_split": "test"}
        task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
        task["doc_to_text"] = EXAMPLE + "Question: {{question}}\nAnswer:"
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task | own))

    def evaluate(backend, **settings):
        from lm_eval.tasks import TaskManager

        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        options = {"batch_size": 4, "device": "cpu", "bootstrap_iters": 0, "task_manager": tasks}
        return lm_eval.simple_evaluate(backend, settings, list(TASKS), **options)

    ours = evaluate("local-completions", model=model, base_url=f"{url}/v1/completions")
    theirs = evaluate("hf", pretrained=model, dtype="float32")
    for kind in TASKS:
        found, expected = (
            {
                name: score
                for name, score in run["results"][kind].items()
                if isinstance(score, float)
            }
            for run in (ours, theirs)
        )
        print(kind, found, expected, sep="\n")
        assert expected
        assert found == pytest.approx(expected, rel=1e-5)

    def answers(run, kind):
        return [answer for sample in run["samples"][kind] for answer in sample["filtered_resps"]]

    assert answers(ours, "generate_until") == answers(theirs, "generate_until")
    pairs = list(zip(*(answers(run, "multiple_choice") for run in (ours, theirs)), strict=True))
    gap = max(abs(one[0] - other[0]) for one, other in pairs)
    print(f"The largest of {len(pairs)} gaps between loglikelihoods is {gap:.1e}")
    assert gap < 1e-3
    assert all(one[1] == other[1] for one, other in pairs)  # whether the choice is the greedy one
