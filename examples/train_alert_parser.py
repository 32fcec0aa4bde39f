"""Train the example adapter: SmolLM2-135M-Instruct learns to turn an alert into JSON.

    python examples/train_alert_parser.py examples/alert-parser

The rows come from the templates below. Training takes about five minutes on two cores.
"""

import json
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LEARNING_RATE = 100, 8, 2e-3
IGNORED = -100

SERVICES = ["billing", "search", "login", "upload", "email", "catalog", "video", "payments", "chat"]
REGIONS = ["Dublin", "Tokyo", "Sydney", "Oregon", "Mumbai", "Paris", "Toronto", "Seoul"]
FAULTS = {
    "timeout": ["timing out", "hanging"],
    "outage": ["down", "unreachable"],
    "errors": ["returning errors", "failing requests"],
}
TEMPLATES = [
    "The {service} service in {region} has been {symptom} for {minutes} minutes.",
    "For {minutes} minutes now, {service} has been {symptom} in {region}.",
    "{region} reports that {service} is {symptom}. It began {minutes} minutes ago.",
]


def make_row(rng):
    fault = rng.choice(sorted(FAULTS))
    fields = {
        "service": rng.choice(SERVICES),
        "region": rng.choice(REGIONS),
        "fault": fault,
        "minutes": rng.randint(2, 90),
    }
    alert = rng.choice(TEMPLATES).format(symptom=rng.choice(FAULTS[fault]), **fields)
    return alert, json.dumps(fields)


def make_batch(tokenizer, rng):
    """Token ids, and labels that count the answer and its end token only."""
    ids, labels = [], []
    for alert, answer in (make_row(rng) for _ in range(BATCH)):
        chat = [{"role": "user", "content": alert}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = tokenizer(answer + tokenizer.eos_token)["input_ids"]
        ids.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([IGNORED] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(ids, batch_first=True, padding_value=tokenizer.pad_token_id),
        "labels": pad(labels, batch_first=True, padding_value=IGNORED),
    }


def main(output):
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32),
        LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    for step in range(1, STEPS + 1):
        loss = model(**make_batch(tokenizer, rng)).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    model.save_pretrained(output)
    (output / "README.md").unlink()  # PEFT's blank model card


if __name__ == "__main__":
    main(Path(sys.argv[1]))
