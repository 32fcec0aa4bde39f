"""A training step and mixed-adapter decoding beside PEFT, in one process.

Each side's turns alternate, and the figures are medians.
"""

import statistics
import time

import numpy as np
import peft
import torch
import transformers

from adapterctl import nn
from adapterctl.adapters.peft_layers import import_bitsandbytes
from adapterctl.data.examples import Example
from adapterctl.nn.models import linear_layers
from adapterctl.runtime.language import LanguageModel
from adapterctl.training import loop
from adapterctl.training.losses import Learner
from adapterctl.training.products import use_onednn
from adapterctl.training.settings import Settings
from adapterctl.training.tokens import Encoder, Sample
from benchmarks.page import table
from examples.make_tutorial_data import BASE, tickets

RANK, ALPHA = 16, 32
ROWS, PROMPT_TOKENS = 32, 8
IGNORED = -100
ROUNDS = 5


def load():
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    return model.requires_grad_(False)


def lora_config(**options):
    return peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", **options)


def medians(actions, rounds):
    """The first round only warms up."""
    times = [[] for _ in actions]
    for _ in range(1 + rounds):
        for action, found in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            found.append(time.perf_counter() - start)
    return [statistics.median(found[1:]) for found in times]


def usual_step(model, rows):
    """A step as transformers' Trainer takes it: padded rows, labels, clipping and fused AdamW."""
    parameters = [p for p in model.train().parameters() if p.requires_grad]
    optimiser = loop.optimiser_for(parameters, paged=False)

    def padded(values, padding):
        tensors = [torch.tensor(value, dtype=torch.long) for value in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, padding)

    inputs = {
        "input_ids": padded((s.tokens for (s,) in rows), 0),
        "attention_mask": padded((np.ones_like(s.tokens) for (s,) in rows), 0),
        "labels": padded((np.where(s.scored, s.tokens, IGNORED) for (s,) in rows), IGNORED),
    }

    def step():
        model(**inputs, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def our_step(rows):
    use_onednn(model := load())
    nn.apply_lora(model, RANK, ALPHA)
    optimiser = loop.optimiser_for([p for p in model.parameters() if p.requires_grad], paged=False)
    return lambda: loop.take_step(Learner(model), optimiser, rows, Settings())


def chat_rows():
    roles = {"prompt": "user", "completion": "assistant"}
    talks = [[{"role": roles[k], "content": v} for k, v in row.items()] for row in tickets()]
    examples = [Example("", messages=tuple(talk), answers=(1,)) for talk in talks[:8]]
    model = LanguageModel(BASE, Learner(load()), transformers.AutoTokenizer.from_pretrained(BASE))
    return Encoder(model, None).encode(examples, skip_long=False)[0]


def training():
    generator = np.random.default_rng(0)
    texts = [[Sample.of([n], generator.integers(1000, size=63).tolist())] for n in range(4)]
    for name, rows in (("4 texts of 64 tokens", texts), ("8 chat rows", chat_rows())):
        theirs = usual_step(peft.get_peft_model(load(), lora_config()), rows)
        layers = usual_step(nn.apply_lora(load(), RANK, ALPHA), rows)
        peer, same_loop, ours = medians([theirs, layers, our_step(rows)], ROUNDS)
        yield f"A step of `train`, {name}", ours, peer
        yield "The same with `nn.LoRALinear` in PEFT's loop", same_loop, peer


def decoder(model, **options):
    """A function that decodes one more token for each row. Also the prompts' logits."""
    tokens = torch.arange(ROWS * PROMPT_TOKENS).view(ROWS, -1)
    cache = transformers.DynamicCache()
    logits = model(tokens, cache=cache, logits_to_keep=1, **options).logits
    return (lambda: model(tokens[:, :1], cache=cache, **options)), logits


@torch.no_grad()
def decoding():
    torch.manual_seed(0)
    names, ours = [f"a{n}" for n in range(ROWS)], load()
    theirs = peft.get_peft_model(load(), lora_config(), names[0])
    for name in names[1:]:
        theirs.add_adapter(name, lora_config())
    layers = []
    for path, base in linear_layers(ours).items():
        if path != "lm_head":
            peer = theirs.eval().base_model.model.get_submodule(path)
            factors = [
                (peer.lora_A[n].weight, peer.lora_B[n].weight.normal_(std=0.01), ALPHA / RANK)
                for n in names
            ]
            layers.append(nn.MultiLoRALinear(base, factors))
            ours.set_submodule(path, layers[-1])
    for distinct in (ROWS, 4):
        ids = [row % distinct for row in range(ROWS)]
        for layer in layers:
            layer.select(ids)
        steps, (bare, found, wanted) = zip(
            decoder(load()),
            decoder(ours),
            decoder(theirs, adapter_names=[names[n] for n in ids]),
            strict=True,
        )
        assert (found - wanted).abs().max() < 1e-3 * (bare - wanted).abs().max()
        alone, mixed, peer = medians(steps, 3 * ROUNDS)
        name = f"{ROWS} rows, {distinct} adapters, over the base's {1e3 * alone:.0f} ms"
        yield f"Decoding a token: {name}", mixed - alone, peer - alone


def steps(work):
    import_bitsandbytes()  # Before PEFT does, which would look for a kernel on the Hub.
    transformers.utils.logging.disable_progress_bar()
    rows = [
        [label, f"{1e3 * own:,.0f}", f"{1e3 * other:,.0f}", f"{other / own:.2f}x"]
        for part in (training, decoding)
        for label, own, other in part()
    ]
    return table(["Run", "adapterctl, ms", "PEFT, ms", "Faster than PEFT"], rows)
