"""What a fleet's worker would import, for a fork server to import once for them all."""

import gc
import importlib

from adapterctl.adapters.peft_layers import import_bitsandbytes

import_bitsandbytes()
for name in (
    *("adapterctl.api.fleet", "adapterctl.evaluation.measuring", "adapterctl.runtime.hosting"),
    *("distributed", "psycopg", "s3fs", "sqlalchemy.dialects.postgresql"),
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
gc.freeze()  # Or each worker's collections would copy all those pages.
