"""Every member of a vLLM class that one of our classes overrides, with vLLM's signature for it.

VLLM_DDTREE_PLATFORM=cpu python -m tests.contract.overrides > tests/contract/overrides.txt
"""

import inspect
import pkgutil
import sys
from contextlib import redirect_stdout
from importlib import import_module

PACKAGES = ("vllm_ddtree.spec_decode", "vllm_ddtree.host", "vllm_ddtree.model_executor")
_ATTENTION = "vllm_ddtree.spec_decode.verify.attention"
_MAMBA2 = "mamba2_attn:Mamba2AttentionMetadataBuilder"
# These are mixed in ahead of whichever back end vLLM picks. Each is held to one of them.
MIXED_AT_RUN_TIME = {
    f"{_ATTENTION}.builder:TreeBuilder": "triton_attn:TritonAttentionMetadataBuilder",
    f"{_ATTENTION}.gqa:GQATreeImpl": "triton_attn:TritonAttentionImpl",
    f"{_ATTENTION}.mla:MLATreeImpl": "mla.triton_mla:TritonMLAImpl",
    "vllm_ddtree.spec_decode.verify.recurrent:TreeStateBuilder": _MAMBA2,
    "vllm_ddtree.host.recurrent:HostStateBuilder": _MAMBA2,
}


def is_ours(cls):
    return cls.__module__.startswith("vllm_ddtree.")


def lineages():
    """The method resolution order of each of our classes."""
    import_module("vllm_ddtree.spec_decode.worker")  # first, as in an engine
    for package in map(import_module, PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for _, cls in inspect.getmembers(import_module(found.name), inspect.isclass):
                if cls.__module__ == found.name:
                    yield cls.__mro__
    for mixin, stock in MIXED_AT_RUN_TIME.items():
        stock = pkgutil.resolve_name(f"vllm.v1.attention.backends.{stock}")
        yield pkgutil.resolve_name(mixin), *stock.__mro__


def overrides():
    """{name: (our member, vLLM's)}"""
    found = {}
    for lineage in lineages():
        for place, cls in enumerate(lineage):
            later = [base for base in lineage[place + 1 :] if base.__module__.startswith("vllm.")]
            for name, member in vars(cls).items() if is_ours(cls) else ():
                stock = next((base for base in later if name in vars(base)), None)
                if stock and _is_written(cls, name):
                    key = f"{cls.__name__} over {stock.__name__}.{name}"
                    found[key] = member, vars(stock)[name]
    return found


def _is_written(cls, name):
    """As against what Python, `dataclass`, `ABC` and `Protocol` put into a class."""
    is_added = name.startswith(("__", "_abc_", "_is_protocol"))
    return not is_added or f"def {name}(" in inspect.getsource(cls)


def signature(member):
    """Names, kinds and whether each has a default. None unless it is a method."""
    function = getattr(member, "__func__", member)
    if not inspect.isfunction(function):
        return None
    return inspect.Signature(
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
    )


def lines():
    return sorted(
        f"{name}{signature(stock) or ''}".replace("=Ellipsis", "=...")
        for name, (_, stock) in overrides().items()
    )


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        text = "\n".join(lines())
    print(text)
