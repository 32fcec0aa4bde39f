"""Tiny language models with a tokenizer, and suites for them."""

import contextlib
import json
import random
import string
from unittest import mock

import tokenizers
import torch
import transformers
import yaml

from tests.support.zoo import VOCABULARY, Tiny

CHAT = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
WORDS = ("the", "cat", "sat", "on", "a", "mat", "and", "then", "ran", "to", "an", "tree", "é")


def save_tokenizer(folder, adds_start=True, chat=CHAT):
    """Letters and a few merges, some of which reach across a prompt's end."""
    merges = [(" ", "t"), (" ", "a"), ("h", "e"), (" t", "he"), ("a", "t"), (":", "x")]
    pieces = ["<pad>", "<s>", "</s>", "?", *string.ascii_lowercase, *string.digits, *" \n:.é"]
    pieces += ["".join(merge) for merge in merges] + list(string.ascii_uppercase)
    vocabulary = {piece: number for number, piece in enumerate(pieces[:VOCABULARY])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="?"))
    core.decoder = tokenizers.decoders.Fuse()
    if adds_start:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    tokenizer.chat_template = chat
    tokenizer.save_pretrained(folder)
    return tokenizer


def talker(folder, adds_start=True, **settings):
    model = Tiny("llama", folder, **{"max_position_embeddings": 160} | settings)
    model.tokenizer = save_tokenizer(folder, adds_start)
    return model


def phrase(generator, most=5):
    return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))


def questions(number=12, seed=0):
    generator = random.Random(seed)
    return [
        {
            "question": phrase(generator),
            "choices": [f"{phrase(generator, 3)} {n}" for n in range(generator.randint(2, 4))],
            "answer": row % 2,
            "text": phrase(generator, 12),
        }
        for row in range(number)
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_suite(folder, *tasks, rows=None, **settings):
    write_rows(folder / "rows.jsonl", rows or questions())
    (path := folder / "suite.yaml").write_text(yaml.safe_dump({"tasks": list(tasks)} | settings))
    return path


def choice_task(**changes):
    task = {"name": "quiz", "kind": "choice", "data": "rows.jsonl", "prompt": "{question}\nanswer:"}
    return task | {"metric": "logprob", "max_drop": 0.1} | changes


def text_task(**changes):
    task = {"name": "prose", "kind": "text", "data": "rows.jsonl", "text": "{text}"}
    return task | {"max_drop": 0.05} | changes


def plain_logprobs(model, context, continuation):
    """(len(continuation), vocabulary), from one whole forward pass on this sequence alone."""
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([(context + continuation)[:-1]])).logits
    return logits[0, -len(continuation) :].double().log_softmax(-1)


def plain_total(model, context, continuation):
    logprobs = plain_logprobs(model, context, continuation)
    return float(logprobs[range(len(continuation)), continuation].sum())


def run_lm_eval(model, folder, tasks, adapter=None, output=None, **options):
    """lm-eval itself, with its own Hugging Face back end, on the task files in ``folder``."""
    import lm_eval
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    arguments = {"pretrained": str(model), "dtype": "float32"}
    tracker = output and EvaluationTracker(output_path=str(output))
    # Describing the environment runs pip, which takes longer than the rest.
    with contextlib.chdir(folder), mock.patch("lm_eval.evaluator.add_env_info"):
        results = lm_eval.simple_evaluate(
            "hf",
            arguments | ({"peft": str(adapter)} if adapter else {}),
            tasks,
            device="cpu",
            batch_size=8,
            bootstrap_iters=0,
            task_manager=TaskManager(include_path=str(folder), include_defaults=False),
            evaluation_tracker=tracker,
            **options,
        )
    if tracker:
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples)
        for task, rows in samples.items():
            tracker.save_results_samples(task, rows)
    return results


def write_lm_eval_task(folder, name, output_type, metrics, data="rows.jsonl", **settings):
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": output_type,
        "metric_list": [{"metric": metric} for metric in metrics],
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | settings))
