"""The sharding engine, in plain torch. `docs/architecture.md` has the glossary and the order of the modules."""

from .tensor import dispatch  # noqa: F401  # gives the sharded tensor its operations
