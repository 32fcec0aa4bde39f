"""What can be done with each of PEFT's methods."""

OWN = ("LORA", "ADALORA", "IA3", "TRAINABLE_TOKENS")
"""Merged by the tile stream."""

THROUGH_PEFT = (
    *("BOFT", "C3A", "DELORA", "FOURIERFT", "GRALORA", "HIRA", "HRA", "LOHA", "LOKR", "MISS"),
    *("OFT", "RANDLORA", "ROAD", "VBLORA", "VERA", "WAVEFT"),
)
"""Merged by PEFT's own layer, a module at a time."""

_VIRTUAL_TOKENS = "adds learned tokens to each input and changes no weight"
_BY_INPUT = "changes the model differently for each input"
_NO_WEIGHT_HOLDS = {
    **dict.fromkeys(
        ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "CPT"), _VIRTUAL_TOKENS
    ),
    **dict.fromkeys(("PREFIX_TUNING", "CARTRIDGE", "ADAPTION_PROMPT"), _VIRTUAL_TOKENS),
    **dict.fromkeys(("XLORA", "POLY", "LILY", "SHADOW"), _BY_INPUT),
    "BOTTLENECK": "adds layers with a nonlinearity, which no change of weights can equal",
}


def obstacle(method: str) -> str | None:
    """Why a method can't be merged, if it can't."""
    if method in OWN or method in THROUGH_PEFT:
        return None
    if reason := _NO_WEIGHT_HOLDS.get(method):
        return f"{method} {reason}, so there is nothing to merge. Serve it attached to its base."
    if (spelt := method.strip().upper()) in (*OWN, *THROUGH_PEFT):
        return f"Its peft_type is {method!r}, which PEFT does not load either. Write {spelt!r}."
    return f"adapterctl does not merge {method} adapters. Use PEFT's merge_and_unload."
