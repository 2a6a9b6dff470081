import numpy as np
import pytest

import attngrad
from tests.conformance.cases import Case, Shape


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_tangent_is_the_central_difference(backend):
    options = Case("jvp", Shape(queries=9, keys=11), ("causal", "softcap", "bias", "sinks", "dropout")).build(
        np.float64
    )
    del options["dout"]
    rng, step = np.random.default_rng(0), 1e-6
    direction = {name: rng.standard_normal(options[name].shape) for name in attngrad.Gradients._fields}
    options |= {"return_lse": True, "backend": backend}
    results, moved = attngrad.attention_jvp(**options, **{f"t{name}": u for name, u in direction.items()})
    ahead, behind = (
        attngrad.attention(**options | {name: options[name] + h * u for name, u in direction.items()})
        for h in (step, -step)
    )
    for index, expected in enumerate(attngrad.attention(**options)):
        np.testing.assert_array_equal(results[index], expected)
        np.testing.assert_allclose(moved[index], (ahead[index] - behind[index]) / (2 * step), atol=1e-7)


def test_plain_tables_where_only_the_values_move():
    q, k, v, tv = np.random.default_rng(0).standard_normal((4, 5, 3))
    out, tout = attngrad.attention_jvp(q, k, v, tv=tv)
    np.testing.assert_allclose([out, tout], [attngrad.attention(q, k, x) for x in (v, tv)], atol=1e-14)


def test_bad_tangents_are_named():
    x = np.ones((5, 3))
    with pytest.raises(ValueError, match=r"tk has shape \(3, 5\); expected that of k, \(5, 3\)"):
        attngrad.attention_jvp(x, x, x, x, x.T)
    with pytest.raises(ValueError, match="tbias is given but bias is not"):
        attngrad.attention_jvp(x, x, x, tbias=np.ones((5, 5)))
    with pytest.raises(TypeError, match="tq has dtype int"):
        attngrad.attention_jvp(x, x, x, x.astype(int))
