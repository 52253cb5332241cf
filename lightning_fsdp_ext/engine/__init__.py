"""The sharding engine, in plain torch. `docs/architecture.md` has the glossary and the order of the modules."""
