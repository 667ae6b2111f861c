# The law of `Recent`: even over the `newest` rows, or else falling with age at `rate`. Age 0 is the newest row.
from libc.math cimport M_LOG2E, exp2, expm1, log, log1p
from libc.stdint cimport int64_t


cdef struct Recency:
    int64_t newest  # 0 where the chance falls.
    double rate


cdef Recency law_of(tuple recency) except *


cdef inline double recent_mass(Recency law, int64_t count) noexcept:
    """Of a partition with this many rows."""
    return min(count, law.newest) if law.newest else -expm1(-law.rate * count)


cdef inline double mass_of_age(Recency law, double newest_mass, int64_t age) noexcept:
    """`newest_mass` is `recent_mass(law, 1)`."""
    return age < law.newest if law.newest else newest_mass * exp2(-law.rate * M_LOG2E * age)


cdef inline int64_t falling_age(Recency law, double mass, int64_t count, double fraction) noexcept:
    """An exponential age, cut off at the oldest row."""
    # `log` is much quicker, and as good unless the chances hardly fall.
    cdef double fall = log(1 - fraction * mass) if mass > 1e-3 else log1p(-fraction * mass)
    return <int64_t>min(fall * (-1 / law.rate), count - 1)
