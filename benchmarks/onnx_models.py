"""Real models exported to ONNX with verification, and how far each is from its adapter."""

import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import adapterctl
from adapterctl.adapters.peft_layers import import_bitsandbytes
from benchmarks import inputs
from benchmarks.page import table

MODELS = {
    inputs.SMALL: ("AutoModelForCausalLM", "CAUSAL_LM"),
    "openai-community/gpt2": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "FacebookAI/roberta-base": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", None),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", None),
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

    return inputs.once(work / f"{base.name}-onnx", make)


def differences(work):
    rows = []
    for name, kind in MODELS.items():
        base = Path(snapshot_download(name, allow_patterns=FILES, ignore_patterns="*/*"))
        shutil.rmtree(output := work / "scratch", ignore_errors=True)
        result = adapterctl.export_onnx(adapter(work, base, *kind), output, base=base)
        figures = f"{result.difference:.1e}", f"{result.adapters[0].strength:.3f}"
        rows.append([name.rpartition("/")[2], result.exporter, *figures])
    return table(["Model", "Exporter", "Largest difference", "Strength"], rows)
