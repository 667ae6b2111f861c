from replaydb._kernels.memory.log import Log

class Heap:
    log: Log
    floor: int
