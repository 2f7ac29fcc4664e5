"""Score lab-procedure videos against checklists, and fine-tune video models on that score.

The Python interface is the names in `__all__` of this package and of its packages `eval`,
`models`, `reward`, `sim` and `train`. Every other name is internal. `__init__.pyi` lists the
public names, and each is imported on first use, so that `labinstruct --help` stays quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
