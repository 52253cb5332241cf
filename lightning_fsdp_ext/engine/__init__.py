"""The sharding engine, in plain torch. `docs/architecture.md` follows a step through it."""
