"""What a server starts from: a bundle's config and its script. See docs/serving.md.

vLLM's CPU kernels look up the base's rows in LoRA slot -1, which is the last. So the base is right
there only while that slot is empty, and a slot that was filled once is never empty again.
"""

from collections.abc import Collection
from dataclasses import dataclass

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import render
from adapterctl.exporters import tokenizers
from adapterctl.exporters.vllm import bundle
from adapterctl.exporters.vllm.bundle import Lock
from adapterctl.exporters.vllm.rules import RANKS
from adapterctl.outputs.staging import Stage

CONFIG, SCRIPT, GENERATION = "vllm.yaml", "start.sh", "generation"

_MOST_ON_A_GPU = 8  # Each slot takes its memory for an adapter of the largest rank.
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

# On a CPU, the base gets the adapter in the last LoRA slot when it shares a batch. The config keeps
# that slot empty, which a GPU has no need of. Later loads would fill it, so then nothing is shared.
on_gpu='{on_gpu}'
on_cpu=${{VLLM_ALLOW_RUNTIME_LORA_UPDATING:+--max-num-seqs 1}}
settings=
if [ -n "$on_gpu$on_cpu" ]; then
  case "${{VLLM_TARGET_DEVICE:-}} $(uname -s) $(vllm --version)" in
    *[Cc][Pp][Uu]* | *Darwin*) settings=$on_cpu ;;
    *) settings=$on_gpu ;;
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
    max_loras: int | None  # The user's own choice.
    stops: Collection[int]  # Tokens that end each adapter's answer, and not the base's.

    def write(self, stage: Stage) -> None:
        import yaml

        anywhere = self.max_loras or len(self.lock.names) + 1
        on_gpu = self.max_loras or min(anywhere, _MOST_ON_A_GPU)
        flags = [f"--{name} {n}" for name, n in self._slots(on_gpu).items() if on_gpu < anywhere]
        text = yaml.safe_dump(self._settings(anywhere), sort_keys=False, width=float("inf"))
        comment = f"# Start with {SCRIPT}, which goes to this folder, and fits max-loras to a GPU."
        stage.put(CONFIG, f"{comment}\n{text}".encode())
        stage.put(SCRIPT, _START.format(config=CONFIG, on_gpu=" ".join(flags)).encode())
        mode = (script := stage.path(SCRIPT)).stat().st_mode
        script.chmod(mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.
        if self.stops:
            generation = tokenizers.stopping_at(self.base, self.stops)
            stage.put(f"{GENERATION}/{tokenizers.GENERATION}", render(generation))

    def _slots(self, slots: int) -> dict[str, int]:
        cached = min(2 * len(self.lock.names), _CACHE_BYTES // self.largest_bytes)
        return {"max-loras": slots, "max-cpu-loras": max(slots, cached)}

    def _settings(self, slots: int) -> dict[str, object]:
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
            "generation-config": f"./{GENERATION}" if self.stops else None,
            "enable-lora": True,
            "max-lora-rank": next(allowed for allowed in RANKS if allowed >= rank),
            **self._slots(slots),
            "lora-modules": [f"{n}=./{s.folder}" for s in lock.adapters for n in s.names],
        }
        return {name: value for name, value in settings.items() if value is not None}
