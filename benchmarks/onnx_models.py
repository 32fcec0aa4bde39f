"""Export real models to ONNX, with verification, and print how far each is from its adapter.

The largest needs 12 GB of memory, so it runs only when it is named.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import adapterctl
from adapterctl.adapters.peft_layers import import_bitsandbytes
from benchmarks import inputs
from benchmarks.merge import LARGE, SMALL

MODELS = {
    "smollm2": (SMALL, "AutoModelForCausalLM", "CAUSAL_LM"),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM", "CAUSAL_LM"),
    "roberta": ("FacebookAI/roberta-base", "AutoModelForSequenceClassification", "SEQ_CLS"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", None),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", None),
    "large": (LARGE, None, None),
}
FORMS = {
    "float32": {},
    "swappable": {"swappable": True},
    "float16": {"dtype": "float16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
FILES = ["*.json", "*.txt", "*.model", "model.safetensors"]


def adapter(work, base, loader, task):
    """Rank 8 on every linear layer, each update about 2% of its weight."""

    def make(folder):
        import_bitsandbytes()
        import peft

        torch.manual_seed(0)
        model = getattr(transformers, loader).from_pretrained(base, dtype=torch.float32)
        config = peft.LoraConfig(task_type=task, r=8, lora_alpha=8, target_modules="all-linear")
        attached = peft.get_peft_model(model, config)
        for layer in attached.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                up = layer.lora_B["default"].weight.data.normal_()
                up *= 0.02 * layer.weight.norm() / layer.get_delta_weight("default").norm().item()
        attached.save_pretrained(folder)

    if loader is None:
        return inputs.adapter(work, base, 16)
    return inputs.once(work / f"{base.name}-onnx", make)


def row(name, form, source, base, output):
    start = time.process_time()
    result = adapterctl.export_onnx(source, output, base=base, **FORMS[form])
    megabytes = sum(path.stat().st_size for path in output.glob("*.onnx*")) / 1e6
    [found] = result.adapters
    cells = [
        *(name.rpartition("/")[2], form, result.exporter, f"{megabytes:,.0f}"),
        *(f"{result.difference:.1e}", f"{found.strength:.3f}", f"{found.distance:.2g}"),
        f"{time.process_time() - start:.0f}{' (cached)' * result.cached}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    shutil.rmtree(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"Any of {', '.join(MODELS)}.")
    parser.add_argument("--forms", default="float32", help=f"Any of {','.join(FORMS)}.")
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "adapterctl-bench")
    )
    arguments = parser.parse_args()
    print(
        "| Model | Form | Exporter | MB | Largest difference | Strength | Distance | CPU seconds |"
    )
    print("|---" * 8 + "|")
    for key in arguments.models or list(MODELS)[:-1]:
        name, *kind = MODELS[key]
        base = Path(snapshot_download(name, allow_patterns=FILES, ignore_patterns="*/*"))
        source = adapter(arguments.work, base, *kind)
        for form in arguments.forms.split(","):
            shutil.rmtree(output := arguments.work / "onnx-checked", ignore_errors=True)
            row(name, form, source, base, output)
