"""Tiny language models with a tokenizer, and suites for them."""

import json
import random
import string

import tokenizers
import torch
import transformers
import yaml

from tests.support.zoo import Tiny

CHAT = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
WORDS = "the cat sat on a mat and then ran to an old tree in rain é".split()


def save_tokenizer(folder, adds_start=True, chat=CHAT):
    """Letters and a few merges, some of which reach across a prompt's end."""
    merges = [(" ", "t"), (" ", "a"), ("h", "e"), (" t", "he"), ("a", "t"), (":", "x")]
    pieces = ["<pad>", "<s>", "</s>", "?", *string.ascii_lowercase, *string.digits, *" \n:.é"]
    vocabulary = {piece: n for n, piece in enumerate(pieces + ["".join(m) for m in merges])}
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
