"""Image-to-video models: how they are found, loaded and run.

The names in `__init__.pyi` are what the author of a model family needs (see docs/extending.md).
The modules of this package are internal.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
