"""The sharded model at work. Three classes hold its state:

    Unit    what one all-gather fetches, and one reduce sends: some flat buffers
    Flat    parameters of one dtype, end to end: this rank's shard, the gathered buffer, and the gradients
    Param   one parameter: its place in a flat buffer, and its tie to the tensors that the user holds

`Runtime` owns the units of one model. `Forward` and `Reducer` drive them through a step. `Prefetcher` decides what to
gather next, and `KeepPolicy` what stays gathered. `MemoryPlanner` decides which blocks recompute, where that is left to
the engine.
"""
