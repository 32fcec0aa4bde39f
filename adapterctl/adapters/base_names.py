"""Where each library's adapter config names its base."""

from adapterctl.adapters import mlx
from adapterctl.documents import Json


def with_base(config: Json, name: str | None, revision: str | None) -> Json:
    if "peft_type" in config:
        pinned = {"revision": revision} if revision or "revision" in config else {}
        return config | {"base_model_name_or_path": name} | pinned
    return config | {"model" if mlx.recognises(config) else "model_name": name}
