"""What a server starts from: a bundle's config and its script. See docs/serving.md.

vLLM's CPU kernels look up the base's rows in LoRA slot -1, which is the last. So the base is right
there only while that slot is empty, and a slot that was filled once is never empty again. A config
with no slot to spare therefore names the GPU's worker, which refuses to start on a CPU.
"""

from dataclasses import dataclass

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import render
from adapterctl.exporters import tokenizers
from adapterctl.exporters.vllm import bundle, slots
from adapterctl.exporters.vllm.bundle import Lock
from adapterctl.outputs.staging import Stage

CONFIG, SCRIPT, GENERATION = "vllm.yaml", "start.sh", "generation"

_GPU_WORKER = "vllm.v1.worker.gpu_worker.Worker"  # What CUDA and ROCm choose by themselves.
_CACHE_BYTES = 8 << 30  # Adapters beyond this are read from disk again when they are needed.

_START = """#!/bin/sh
# Starts vLLM on this bundle, wherever it lies. Arguments go to `vllm serve`, and override {config}.
set -eu
model=
case ${{1:--}} in
  -*) ;;
  *) model=$1; shift; [ ! -d "$model" ] || model=$(CDPATH= cd -- "$model" && pwd) ;;
esac
CDPATH= cd -- "$(dirname -- "$0")"

# On a CPU, the base gets the adapter in the last LoRA slot when it shares a batch, so that slot
# must stay empty. Later loads would fill it, so where those are allowed, nothing is shared.
settings='{anywhere}'
on_cpu="{on_cpu}${{VLLM_ALLOW_RUNTIME_LORA_UPDATING:+ --max-num-seqs 1}}"
if [ -n "$on_cpu" ]; then
  case "${{VLLM_TARGET_DEVICE:-}} $(uname -s) $(vllm --version | grep -v ' ')" in  # Less its log.
    *[Cc][Pp][Uu]* | *Darwin*) settings="$settings $on_cpu" ;;
  esac
fi
exec vllm serve ${{model:+"$model"}} $settings "$@" --config {config}
"""


@dataclass(frozen=True, slots=True)
class Launch:
    lock: Lock
    base: Checkpoint
    includes_base: bool
    largest_bytes: int  # Of one adapter.
    max_loras: int | None  # The user's own choice. A CPU may need more.

    def write(self, stage: Stage) -> None:
        import yaml

        needed = len(self.lock.names) + 1
        given = self.max_loras or min(needed, slots.ON_A_GPU)
        settings, anywhere, on_cpu = self._settings(given), "", ""
        comment = f"# Start with {SCRIPT}, or run `vllm serve --config {CONFIG}` in this folder.\n"
        if given < needed:
            settings = {"worker-cls": _GPU_WORKER} | settings
            comment += f"# This is for a GPU. A CPU needs more slots, which {SCRIPT} gives it.\n"
            anywhere = "--worker-cls auto"
            on_cpu = " ".join(f"--{name} {n}" for name, n in self._slots(needed).items())
        text = yaml.safe_dump(settings, sort_keys=False, width=float("inf"))
        stage.put(CONFIG, (comment + text).encode())
        stage.put(SCRIPT, _START.format(config=CONFIG, anywhere=anywhere, on_cpu=on_cpu).encode())
        mode = (script := stage.path(SCRIPT)).stat().st_mode
        script.chmod(mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.
        if self.lock.stops:
            generation = tokenizers.stopping_at(self.base, self.lock.stops)
            stage.put(f"{GENERATION}/{tokenizers.GENERATION}", render(generation))

    def _slots(self, number: int) -> dict[str, int]:
        cached = min(2 * len(self.lock.names), _CACHE_BYTES // self.largest_bytes)
        return {"max-loras": number, "max-cpu-loras": max(number, cached)}

    def _settings(self, max_loras: int) -> dict[str, object]:
        lock, fields = self.lock, bundle.base_fields(self.base, self.includes_base)
        rank = max(served.rank for served in lock.adapters)
        template, *others = lock.chat_templates
        # A relative path that does not exist is looked for on the Hub, unless it starts with a dot.
        settings = {
            "host": "127.0.0.1",  # vLLM's own default is every interface, with no key.
            "model": fields["base_model_name_or_path"],
            "revision": fields["revision"],
            "served-model-name": bundle.base_name(self.base),
            "quantization": "bitsandbytes" if lock.trained_on else None,
            "chat-template": f"./{template}" if template and not others else None,
            "generation-config": f"./{GENERATION}" if lock.stops else None,
            "enable-lora": True,
            "max-lora-rank": slots.rank_for(rank),
            **self._slots(max_loras),
            "lora-modules": [f"{n}=./{s.folder}" for s in lock.adapters for n in s.names],
        }
        return {name: value for name, value in settings.items() if value is not None}
