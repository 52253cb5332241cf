"""Lightning's side of the package.

`strategy.py` (for the Trainer) and `fabric.py` translate Lightning's hooks into calls on a `run.Run`, which drives the
engine. What else the two strategies have in common is in their base class, `shared.SharedStrategy`.
"""
