"""Holds a route's results to the accuracy rule."""

import functools

from attngrad.layout import wide_dtype
from attngrad.reference.accuracy import expected_results


def assert_accurate(results, arguments, expected=None):
    """Names each result that is off, and by how many times its allowance."""
    expected = dict(expected or expected_results(**arguments))
    if arguments.get("dlse") is None:
        del expected["lse"]
    assert results.keys() == expected.keys()
    dtype = arguments["q"].dtype
    faults = []
    for name, result in results.items():
        own_dtype = wide_dtype(dtype) if name == "lse" else dtype if name == "out" else arguments[name[1:]].dtype
        assert (name, result.shape, result.dtype) == (name, expected[name].value.shape, own_dtype)
        if not expected[name].accepts(result):
            faults.append(f"{name} is off by {expected[name].error(result):.3g}, over {expected[name].allowance:.3g}")
    assert not faults, "; ".join(faults)


@functools.lru_cache(maxsize=1)  # routes take a case in turn
def _prepared(case, dtype):
    arguments = case.build(dtype)
    return arguments, expected_results(**arguments)


def check_case(case, dtype, route):
    arguments, expected = _prepared(case, dtype)
    assert_accurate(route(**arguments), arguments, expected)
