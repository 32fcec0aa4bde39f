"""Take LoRA adapters from the trainer to production, and prove each step.

``__init__.pyi`` lists the public names. Each is imported on first use, so that a program pays only
for the verbs that it calls.
"""

import lazy_loader

from adapterctl.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
