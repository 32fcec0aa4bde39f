"""Take an adapter for a real model from training to every target, as a new user would.

    python walk.py NEW_FOLDER

install.py runs this in an environment that has adapterctl and no extra. The base is downloaded
once and then served by the tests' loopback Hub, so no command talks to the real one.
"""

import filecmp
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

import huggingface_hub.constants
import yaml

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAMS = Path(sysconfig.get_path("scripts"))
LOOPBACK_HUB = Path(__file__).resolve().parents[1] / "tests" / "support" / "hub.py"

FAULTS = {"repair": "will not turn on", "theft": "was stolen", "access": "rejects my PIN"}
DEVICES, SITES = ("laptop", "phone", "tablet", "router"), ("Oslo", "Quito", "Accra", "Hanoi")
PROMPT = "Ticket: The phone in Riga was stolen. Queue:"


def adapterctl(command, exits=0, **environment):
    """Run a command. Returns its result or its error, from --json."""
    started = time.monotonic()
    done = subprocess.run(
        [PROGRAMS / "adapterctl", *shlex.split(command), "--json"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    print(f"{time.monotonic() - started:5.1f} s  adapterctl {command}", flush=True)
    assert done.returncode == exits, f"It exited with {done.returncode}.\n{done.stderr}"
    assert "Warning" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def write_inputs():
    rows = [
        {"prompt": f"Ticket: The {device} in {site} {fault}. Queue:", "completion": f" {queue}"}
        for site, device, (queue, fault) in itertools.product(SITES, DEVICES, FAULTS.items())
    ]
    for name, part in (("held-out", rows[:12]), ("tickets", rows[12:])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    task = {"name": "routing", "kind": "text", "data": "held-out.jsonl", "min_gain": 0.2}
    task |= {"prompt": "{prompt}", "completion": "{completion}"}
    Path("suite.yaml").write_text(yaml.safe_dump({"tasks": [task]}))


def release():
    """Train, add, gate and promote. Returns the version."""
    trained = adapterctl(f"train {BASE} --data tickets.jsonl --learning-rate 1e-3 -o trained")
    version = adapterctl("add trained tickets")
    assert (version["digest"], version["base"]["repository"]) == (trained["digest"], BASE)
    adapterctl("protect prod --suite suite.yaml")
    adapterctl("promote tickets:1 prod", exits=4)
    (task,) = adapterctl("gate tickets:1 --suite suite.yaml")["tasks"]
    assert task["candidate"] < task["baseline"] / 2, task
    assert adapterctl("promote tickets:1 prod")["version"] == 1
    adapterctl("report -o site")
    assert "routing" in Path("site/adapters/tickets/1.html").read_text(encoding="utf-8")
    return adapterctl("show tickets@prod")


def merge_and_unmerge(base):
    assert adapterctl("merge tickets@prod -o merged")["kept"] > 0.9
    adapterctl("unmerge merged -o restored")
    assert not filecmp.cmp("merged/model.safetensors", base / "model.safetensors", shallow=False)
    names = [path.name for path in base.iterdir()]
    assert filecmp.cmpfiles("restored", base, names, shallow=False)[0] == names


def dequantize(base):
    from safetensors.torch import load_file

    adapterctl(
        f"train {BASE} --data tickets.jsonl --method qlora --targets v_proj --steps 2 -o nf4"
    )
    adapterctl("merge nf4 --dequantize -o dequantized")
    adapterctl("verify dequantized")
    # The adapter leaves this weight alone, so a block of it can hold only NF4's 16 levels.
    before, after = (
        load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight"][0, :64]
        for folder in (base, Path("dequantized"))
    )
    assert len(after.unique()) <= 16 < len(before.unique())


def share(version, elsewhere):
    assert adapterctl("push tickets@prod org/tickets")["private"]
    pulled = adapterctl("pull org/tickets@v1", **elsewhere)
    assert (pulled["digest"], pulled["base"]) == (version["digest"], version["base"])


def install_extras(address):
    """Meet each extra's absence, and run the command that the error gives."""
    task = {"name": "piqa", "kind": "lm-eval", "max_drop": 0.02}
    Path("lm-eval.yaml").write_text(yaml.safe_dump({"tasks": [task]}))
    for command in (
        "export gguf tickets@prod -o tickets.gguf",
        "export onnx tickets@prod -o onnx",
        "gate tickets@prod --suite lm-eval.yaml",
        f"gate --alias prod --scheduler tcp://{address}",
        f"init --db postgresql://{address}/adapters --store store",
        f"init --db {shlex.quote(str(Path('s3.db').resolve()))}"
        f" --store s3://adapters?endpoint_url=http://{address}",
    ):
        hint = adapterctl(command, exits=1)["hint"]
        wanted = shlex.split(re.search(r"`pip install (.+?)`", hint)[1])
        assert not any(name.startswith(("adapterctl", ".")) for name in wanted), hint
        subprocess.run([sys.executable, "-m", "pip", "install", *wanted], check=True)


def export():
    adapterctl("export vllm --alias prod -o bundle")
    assert "tickets-v1" in Path("bundle/vllm.yaml").read_text(encoding="utf-8")
    adapterctl("export peft tickets@prod -o clean")
    adapterctl("export gguf tickets@prod -o tickets.gguf")
    adapterctl("verify tickets.gguf")
    assert adapterctl("export onnx tickets@prod -o onnx")["verified"]


def compare_outputs(base):
    """Each output, in the library that it is for, against the trained adapter in PEFT."""
    import onnxruntime_genai as og
    import peft
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    ids = transformers.AutoTokenizer.from_pretrained("merged")(
        PROMPT, return_tensors="pt"
    ).input_ids

    def logprobs(folder, adapter=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
        with torch.no_grad():
            return model(ids).logits[0, -1].log_softmax(-1)

    graph = og.Model("onnx")
    generator = og.Generator(graph, og.GeneratorParams(graph))
    generator.append_tokens(ids[0].tolist())
    wanted = logprobs(base, "trained")
    effect = (logprobs(base) - wanted).norm()
    for name, found, allowed in (
        ("merged", logprobs("merged"), 0.05),  # Its weights are rounded to bfloat16.
        ("peft", logprobs(base, "clean"), 0.001),
        ("vllm", logprobs(base, "bundle/adapters/tickets-v1"), 0.001),
        ("onnx", torch.tensor(generator.get_logits()).flatten().log_softmax(-1), 0.001),
    ):
        gap = (found - wanted).norm() / effect
        print(f"{name} is {gap:.1e} of the adapter's effect away from it.")
        assert gap < allowed


if __name__ == "__main__":
    (work := Path(sys.argv[1]).resolve()).mkdir()
    os.chdir(work)
    needed = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    base = Path(huggingface_hub.snapshot_download(BASE, allow_patterns=needed, local_dir="base"))
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # For this process, or PEFT fetches a kernel.
    with runpy.run_path(LOOPBACK_HUB)["serving"](work) as hub:
        shutil.rmtree(base / ".cache")
        hub.publish(BASE, base)
        os.environ.pop("ADAPTERCTL_DB", None)
        os.environ.update(hub.env, ADAPTERCTL_CACHE=str(work / "cache"))
        write_inputs()
        version = release()
        merge_and_unmerge(base)
        dequantize(base)
        share(version, hub.machine(work / "elsewhere"))
        install_extras(hub.url.removeprefix("http://"))
        export()
    compare_outputs(base)
