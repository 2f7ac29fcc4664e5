"""Judge a video against its task's checklist, and compute the paper's score from the verdicts.

The names in `__init__.pyi` are the public types for writing a judge or a reward term. The modules
in this package are internal.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
