# Noticing a step whose observation is not the one that its stream's last step led to.
#
# Each row has a fingerprint of its `obs` and one of its `next_obs`, made of the CRCs that its digest needs
# anyway. Equal fingerprints mean that there is no jump. Where they differ, plain fields are compared number by
# number, since the same numbers can have other bytes: in another dtype, as -0.0, or as another NaN.

cdef enum:
    # Whether some streams' episodes are cut at jumps: `Cuts` in `_schema/jumps.py`.
    CUTS_AS_THE_TASK, CUTS_ALWAYS, CUTS_NEVER

cdef struct Fingerprints:
    uint32_t obs
    uint32_t next_obs

cdef struct Succession:
    # The columns of one part of `obs`, and of that part of `next_obs`.
    Py_ssize_t obs
    Py_ssize_t next_obs


cdef bint same_numbers(Column one, const char *ones, Column other, const char *others) noexcept nogil:
    """Where two dtypes differ, the numbers may differ by the rounding of the narrower one."""
    cdef Py_ssize_t i
    cdef double a, b, tolerance = 0
    if one.dtype.type_num == other.dtype.type_num:
        if memcmp(ones, others, one.row_bytes) == 0:
            return True
        if one.sign_every != one.item_bytes:  # Only real floats have two forms of a number.
            return False
    elif one.sign_every == 2 or other.sign_every == 2:
        tolerance = 1.0 / (1 << 10)
    elif one.sign_every == 4 or other.sign_every == 4:
        tolerance = 1.0 / (1 << 23)
    for i in range(one.row_bytes // one.item_bytes):
        a = number_at(ones, i, one.dtype.type_num, one.item_bytes)
        b = number_at(others, i, other.dtype.type_num, other.item_bytes)
        # The second term is for numbers that are too small for the narrower dtype's full precision.
        if a != b and (a == a or b == b) and not fabs(a - b) <= tolerance * (min(fabs(a), fabs(b)) + 1.0 / (1 << 14)):
            return False
    return True
