"""The chances that `Recent` gives, for callers in Python. `recency.pxd` has the law itself."""

cimport numpy as cnp

from replaydb._kernels.arrays cimport doubles, int64s, vector

cnp.import_array()


cdef Recency law_of(tuple recency) except *:
    cdef Recency law = Recency(recency[0], recency[1])
    if law.newest < 0 or (law.newest == 0 and not 1e-300 < law.rate < 1e300):
        raise ValueError(f"{recency} is no law of recency")
    return law


def recent_masses(tuple recency, cnp.ndarray counts):
    cdef Recency law = law_of(recency)
    cdef cnp.ndarray masses = vector(cnp.PyArray_SIZE(counts), cnp.NPY_FLOAT64)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(counts)):
        doubles(masses)[i] = recent_mass(law, int64s(counts)[i])
    return masses


def recent_chances(tuple recency, int64_t count, cnp.ndarray ages):
    """Of the rows with these ages, among this many."""
    cdef Recency law = law_of(recency)
    cdef cnp.ndarray chances = vector(cnp.PyArray_SIZE(ages), cnp.NPY_FLOAT64)
    cdef double newest_mass = recent_mass(law, 1), mass = recent_mass(law, count)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ages)):
        doubles(chances)[i] = mass_of_age(law, newest_mass, int64s(ages)[i]) / mass
    return chances
