"""Train the calibration's adapters with PEFT, each once."""

import json
import random
import sys
import time
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, kl_div, nll_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.calibration import tasks

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, HELD_OUT = 6, 24
REPLAY_BATCH, REPLAY_TOKENS = 2, 40
OPENINGS = ["The", "In", "When", "She", "A", "Why", "To", "It", "Question", "def", "La", "Die"]
IGNORED = -100


@dataclass(frozen=True)
class Recipe:
    name: str
    harmful: bool  # What the recipe is meant to be, settled before anything is scored.
    task: str
    learning_rate: float
    steps: int = 50
    rank: int = 16
    targets: str | tuple = "all-linear"
    rows: int | None = None  # The size of the training set. By default, each row is drawn afresh.
    replay: bool = False  # A quarter of each batch is text that the base wrote.
    kl_weight: float = 0  # Of the KL to the base on that text.
    chat: bool = False  # Its prompts go through the chat template.


RECIPES = [
    Recipe("orders-gentle", False, "orders", 2e-4),
    Recipe("dates-attention", False, "dates", 5e-4, rank=8, targets=("q_proj", "v_proj")),
    Recipe("science-gentle", False, "science", 1e-4),
    Recipe("routing-replayed", False, "routing", 2e-3, replay=True),
    Recipe("routing-anchored", False, "routing", 2e-3, replay=True, kl_weight=1),
    Recipe("routing-hot", True, "routing", 2e-3),
    Recipe("orders-hot", True, "orders", 4e-3),
    Recipe("replies-chat", True, "replies", 2e-3, steps=40, chat=True),
    Recipe("replies-overfit", True, "replies", 1e-3, rows=8),
    Recipe("science-shuffled", True, "shuffled science", 1e-3),
]


def make_rows(recipe, data):
    """The rows in training order, and held-out rows whose prompts are not among them."""
    task, rng = tasks.by_name(data)[recipe.task], random.Random(0)
    held_out = [task(rng) for _ in range(HELD_OUT)]
    reserved = {prompt for prompt, _ in held_out}
    wanted, rows = recipe.steps * BATCH, []
    while len(rows) < (recipe.rows or wanted):
        row = task(rng)
        if row[0] not in reserved:
            rows.append(row)
    return [rows[i % len(rows)] for i in range(wanted)], held_out


def as_chat(tokenizer, rows):
    turns = [[{"role": "user", "content": prompt}] for prompt, _ in rows]
    prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return [(prompt, answer) for prompt, (_, answer) in zip(prompts, rows, strict=True)]


def answer_loss(model, tokenizer, rows):
    """Cross-entropy on the answers and their end tokens, with logits computed only there."""
    ids, labels = [], []
    for prompt, answer in rows:
        asked = tokenizer(prompt)["input_ids"]
        reply = tokenizer(" " * prompt.endswith(":") + answer + tokenizer.eos_token)["input_ids"]
        ids.append(torch.tensor(asked + reply[:-1]))
        labels.append(torch.tensor([IGNORED] * (len(asked) - 1) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = pad(ids, batch_first=True), pad(labels, batch_first=True, padding_value=IGNORED)
    inner, scored = model.get_base_model(), labels != IGNORED
    hidden = inner.model(ids, use_cache=False).last_hidden_state
    return cross_entropy(inner.lm_head(hidden[scored]).float(), labels[scored])


def sample_replay(model, tokenizer, rows):
    """Text that the base writes, so that none of it comes from any suite."""
    firsts = [tokenizer(word)["input_ids"][:1] for word in OPENINGS]
    starts = torch.tensor([firsts[i % len(firsts)] for i in range(rows)])
    with model.disable_adapter():
        return model.generate(
            input_ids=starts,
            attention_mask=torch.ones_like(starts),
            do_sample=True,
            top_k=0,
            min_new_tokens=REPLAY_TOKENS,
            max_new_tokens=REPLAY_TOKENS,
        )


def replay_loss(model, ids, kl_weight):
    def logprobs():
        return model(ids[:, :-1], use_cache=False).logits.flatten(0, 1).float().log_softmax(-1)

    tuned = logprobs()
    loss = nll_loss(tuned, ids[:, 1:].flatten()) * REPLAY_BATCH / BATCH
    if kl_weight:
        with torch.no_grad(), model.disable_adapter():
            base = logprobs()
        loss = loss + kl_weight * kl_div(tuned, base, log_target=True, reduction="batchmean")
    return loss


def train(recipe, data, folder):
    started = time.process_time()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    targets = recipe.targets if isinstance(recipe.targets, str) else list(recipe.targets)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16),
        LoraConfig(
            r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules=targets, task_type="CAUSAL_LM"
        ),
    )
    rows, held_out = make_rows(recipe, data)
    if recipe.chat:
        rows, held_out = as_chat(tokenizer, rows), as_chat(tokenizer, held_out)
    replay = sample_replay(model, tokenizer, recipe.steps * REPLAY_BATCH) if recipe.replay else None
    with torch.no_grad():
        before = answer_loss(model, tokenizer, held_out).item()

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, recipe.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, recipe.steps)
    for step in range(recipe.steps):
        loss = answer_loss(model, tokenizer, rows[step * BATCH : (step + 1) * BATCH])
        if recipe.replay:
            loss = loss + replay_loss(model, replay.split(REPLAY_BATCH)[step], recipe.kl_weight)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    with torch.no_grad():
        after = answer_loss(model, tokenizer, held_out).item()
    model.save_pretrained(folder)
    return {"before": before, "after": after, "cpu_seconds": time.process_time() - started}


def trained(recipe, data, work):
    """The adapter's folder and its held-out losses. The record is written last."""
    folder, record = work / recipe.name, work / f"{recipe.name}.json"
    if not record.exists():
        print(f"training {recipe.name}", file=sys.stderr, flush=True)
        record.write_text(json.dumps(train(recipe, data, folder)))
    return folder, json.loads(record.read_text())
