"""Write the tutorial's two files into a folder.

    python examples/make_tutorial_data.py FOLDER

tickets.jsonl is a narrow task, made from the templates below. general.jsonl is text for replay.
The base writes that itself, so it holds what the base knows and comes from no suite.
"""

import json
import random
import re
import sys
from pathlib import Path

import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICKETS, PASSAGES, PASSAGE_TOKENS = 300, 128, 48

DEVICES = ["laptop", "phone", "tablet", "printer", "router", "monitor", "headset", "scanner"]
SITES = ["Oslo", "Quito", "Accra", "Hanoi", "Riga", "Lima", "Split", "Pune"]
FAULTS = {
    "repair": ["The {device} in {site} will not turn on.", "Someone in {site} dropped a {device}."],
    "access": ["I am locked out of my {device} in {site}.", "The {site} {device} rejects my PIN."],
    "order": ["We need another {device} in {site}.", "Please buy a {device} for the {site} team."],
    "theft": ["A {device} was stolen in {site}.", "Our {device} has vanished from {site}."],
}
OPENINGS = [
    *("The history of", "In recent years,", "When she came", "Scientists have", "To cook a"),
    *("Most people", "It was late", "The city of", "Question: Why do", "Question: What is"),
    *("Instruction: Write", "def get_", "import os\n", "La vida es", "Die Stadt ist", "Il y a"),
]


def tickets():
    rng = random.Random(0)
    for _ in range(TICKETS):
        queue, device = rng.choice(sorted(FAULTS)), rng.choice(DEVICES)
        text = rng.choice(FAULTS[queue]).format(device=device, site=rng.choice(SITES))
        yield {"prompt": f"Ticket: {text} Queue:", "completion": f" {queue}/{device}"}


def passages():
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    openings = [OPENINGS[n % len(OPENINGS)] for n in range(PASSAGES)]
    torch.manual_seed(0)
    tokens = model.generate(
        **tokenizer(openings, padding=True, return_tensors="pt"),
        do_sample=True,
        top_k=0,  # Sampling from the likeliest tokens alone would teach it to be too sure.
        min_new_tokens=PASSAGE_TOKENS,
        max_new_tokens=PASSAGE_TOKENS,
    )
    for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
        # Training puts an end token after each row, so stop at the last sentence or line.
        whole = re.match(r"(?s).{60,}[.?!\n]", text)
        yield {"text": whole[0].strip() if whole else text}


if __name__ == "__main__":
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, rows in (("tickets", tickets()), ("general", passages())):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
