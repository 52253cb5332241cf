"""The strategy for Fabric. Importing the package registers `Fabric(strategy="fsdp_ext")`."""

from .integration.fabric import FSDPExtStrategy

__all__ = ["FSDPExtStrategy"]

FSDPExtStrategy.__module__ = __name__  # the name in pickles and saved configurations
