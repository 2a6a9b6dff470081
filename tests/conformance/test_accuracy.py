"""Outputs and gradients against float64, by the accuracy rule."""

from tests.conformance.cases import LAYOUTS, OPTIONS, Case, Shape, random_case
from tests.conformance.judge import assert_accurate, check_case
from tests.conformance.route import on_cases, on_routes

SQUARE = Shape(batch=(2,), heads=2, key_heads=1, queries=131, keys=131)
GENERATION = Shape(queries=3, keys=300, key_size=40, value_size=24)
EVERYTHING = ("window", "key_mask", "segments", "mask", "softcap", "bias", "alibi", "sinks", "dropout", "lse")


@on_cases([Case(f"{name}-{shape}", shape, (name,)) for name in OPTIONS for shape in (Shape(), SQUARE, GENERATION)])
def test_each_option_alone(case, dtype, route):
    check_case(case, dtype, route)


@on_cases(
    [
        Case(f"{length}-{'-'.join(options)}", Shape((), 2, 1, length, length, 16, 5), options)
        for length in (1, 7, 63, 64, 65, 129, 257, 300)
        for options in ((), ("causal",))
    ]
    + [Case("600", Shape((), 1, 1, 600, 600, 16, 5), ("causal",))]
)
def test_lengths_at_tile_edges(case, dtype, route):
    check_case(case, dtype, route)


@on_cases(
    [
        Case(f"{queries}-{keys}-{heads}", Shape((), heads, 2, queries, keys, 64, 48), ("causal",) * (queries % 2))
        for queries, keys, heads in [(1, 1030, 2), (1, 600, 16), (2, 257, 6), (5, 600, 2), (8, 2100, 2), (9, 513, 4)]
    ]
    + [Case("600-3", Shape((), 2, 2, 600, 3))]
)
def test_very_unequal_lengths(case, dtype, route):
    check_case(case, dtype, route)


@on_cases(
    [
        Case(f"{queries}-{key_size}-{value_size}", Shape((), 2, 1, queries, 67, key_size, value_size))
        for key_size, value_size in [(1, 1), (2, 33), (15, 1), (64, 64), (96, 65), (192, 128), (257, 7), (512, 512)]
        for queries in (2, 9, 37)
    ]
)
def test_head_sizes(case, dtype, route):
    check_case(case, dtype, route)


@on_cases(
    [
        Case(f"{queries}-{size}-{draw}", Shape((), heads, 1, queries, keys, size, 5))
        for heads, queries, keys in [(1, 11, 59), (12, 1, 300)]
        for size in (64, 128)
        for draw in range(3)
    ]
)
def test_small_tables_for_which_blas_is_more_accurate(case, dtype, route):
    check_case(case, dtype, route)


@on_cases(
    [
        Case(f"{layout}-{shape}-{len(options)}", shape, options, (layout,))
        for layout in LAYOUTS
        for shape, options in ((Shape(), ()), (Shape(), EVERYTHING), (GENERATION, ()))
    ]
)
def test_memory_layouts(case, dtype, route):
    check_case(case, dtype, route)


@on_cases([random_case(number) for number in range(80)])
def test_mixtures(case, dtype, route):
    check_case(case, dtype, route)


@on_routes("float32")
def test_plain_tables_are_one_head(route, dtype):
    arguments = Case("tables", Shape((), 1, 1, 21, 34), ("causal", "key_mask", "full_bias", "sinks", "lse")).build(
        dtype
    )
    arguments |= {name: arguments[name][0] for name in ("q", "k", "v", "dout", "dlse", "bias")}
    assert_accurate(route(**arguments), arguments)
