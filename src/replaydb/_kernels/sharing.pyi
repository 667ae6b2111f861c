from replaydb._kernels.log import Log

class Heap:
    log: Log
    floor: int
