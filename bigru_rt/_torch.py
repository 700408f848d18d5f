"""PyTorch is needed to compile, but not to run a saved model on the CPU."""

import importlib.util
import sys


def has_torch() -> bool:
    """Without importing it, which takes seconds."""
    return sys.modules.get("torch") is not None or importlib.util.find_spec("torch") is not None


def require_torch(what: str) -> None:
    if not has_torch():
        raise ImportError(
            f"{what} needs PyTorch, which is not installed. Run `pip install torch`; or for a GPU, "
            "uninstall bigru_rt_skinny and install bigru_rt",
            name="torch",
        )
