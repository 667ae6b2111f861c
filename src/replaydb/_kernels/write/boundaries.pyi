from replaydb._kernels.memory.layout import Layout

class Boundaries:
    were_apart: bool
    def __init__(self, layout: Layout, plan: object) -> None: ...
