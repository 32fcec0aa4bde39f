"""Run by vLLM's own Python: load bundles as its server would, and report where the factors went.

It builds each model but runs none, so it also reaches those that have no kernels on a CPU.
"""

import contextlib
import json
import os
import sys
import tempfile
import traceback
from importlib.machinery import ModuleSpec
from unittest import mock

import torch
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
make_arg_parser(parser.add_subparsers().add_parser("serve"))


def wrap_experts(self, layer):
    """All of the wrapper's own start-up but the search for a GPU kernel."""
    with contextlib.suppress(RuntimeError):
        start_wrapper(self, layer)
    self._moe_kernel = None


start_wrapper, FusedMoEWithLoRA.__init__ = FusedMoEWithLoRA.__init__, wrap_experts
FusedMoEWithLoRA.set_mapping = lambda self, kernels: None
# Models with a vision tower import torchvision, which this build lacks. No image is read here.
for part in (
    "",
    ".transforms",
    ".transforms.v2",
    ".transforms.functional",
    ".transforms.v2.functional",
):
    sys.modules[f"torchvision{part}"] = mock.MagicMock(__spec__=ModuleSpec("torchvision", None))


def products(weights):
    """The squared norm of each matrix's update."""
    downs, ups = weights.lora_a, weights.lora_b
    pairs = zip(downs, ups, strict=True) if isinstance(downs, list) else [(downs, ups)]
    return [(up @ down).square().sum((-2, -1)).tolist() for down, up in pairs if up is not None]


def load(folder, store):
    os.chdir(folder)
    options = ["--enforce-eager", "--dtype", "float32", "--max-model-len", "32"]
    arguments = parser.parse_args(["serve", "--config", "vllm.yaml", *options])
    if arguments.quantization:  # Its plugin needs a GPU.
        return {"quantization": arguments.quantization}
    with open(f"{arguments.model}/config.json") as file:  # noqa: PTH123
        [name] = json.load(file)["architectures"]
    # Else it would start a process to look at each class.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    arguments.skip_tokenizer_init = arguments.language_model_only = True
    arguments.mm_device_do_normalize = False  # That needs the image processor.
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        destroy_model_parallel()
        initialize_model_parallel(1, 1)
        model = initialize_model(config)
        worker = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        worker.create_lora_manager(model, config)
        [module] = arguments.lora_modules
        worker.add_adapter(LoRARequest(module.name, 1, module.path))
    manager = worker._adapter_manager
    found = manager.get_adapter(1).loras
    return {
        "applied": {name: products(found[name]) for name in found if name in manager.modules},
        "skipped": [n for n in found if n.removesuffix(".base_layer") not in manager.modules],
    }


if __name__ == "__main__":
    output, *folders = sys.argv[1:]
    reports = {}
    with tempfile.TemporaryDirectory() as scratch:
        for folder in folders:
            try:
                reports[folder] = load(folder, f"{scratch}/store")
            except Exception:
                reports[folder] = {"error": traceback.format_exc()[-1500:]}
    with open(output, "w") as file:  # noqa: PTH123
        json.dump(reports, file)
