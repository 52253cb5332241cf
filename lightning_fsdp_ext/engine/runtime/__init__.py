"""The running model: forward hooks, the aliases of gathered weights, and backward."""
