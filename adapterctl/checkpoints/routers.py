"""Tell a mixture's routers from the model's ordinary layers."""

from adapterctl.checkpoints.layout import Layout


def routers(layout: Layout) -> set[str]:
    """The weights that choose among fused experts. PEFT can't wrap these as it does a layer."""
    # A class token or a position table has three dimensions too, of which the first is 1.
    stacks = (name for name, parameter in layout.parameters.items() if parameter.experts > 1)
    blocks = {name.rsplit(".", 2)[0] for name in stacks}
    names = {f"{block}.{leaf}.weight" for block in blocks for leaf in ("gate", "router")}
    return names & layout.parameters.keys()
