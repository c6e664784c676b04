"""Violence detection in video, and how much of it comes from the people rather than the scenery."""

import lazy_loader

__version__ = "0.8.0"

# Each name in `__init__.pyi` is imported on first use, so that the command line starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
