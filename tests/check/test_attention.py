import functools

import jax
import numpy as np
import pytest
import torch

import attngrad
from attngrad import check_attention, reference
from tests.check.kernels import tiled

QUICK = {"dtypes": "float32", "head_sizes": 8, "skip": "hard cases"}


def plain(q, k, v, causal=False, scale=None):
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return scores.softmax(-1) @ v


def names(report):
    return [diagnosis.name for diagnosis in report.diagnoses]


@pytest.mark.parametrize(("dtype", "bottom_right"), [("float32", True), ("float64", False), ("bfloat16", True)])
def test_a_correct_kernel_passes_with_either_alignment(dtype, bottom_right):
    check_attention(*tiled(None, bottom_right), dtypes=dtype).assert_ok()


@pytest.mark.parametrize(
    ("fault", "wrong", "diagnosis", "smallest"),
    [
        ("no scale", "q k", "scale-missing", "q (1, 1, 2, 8), k (1, 1, 2, 8)"),
        ("mask ignored", "q k v", "mask-ignored", "q (1, 1, 2, 8), k (1, 1, 2, 8), v (1, 1, 2, 8), causal=True"),
        ("other alignment", "q k v", "mask-misaligned", "q (1, 1, 1, 8), k (1, 1, 2, 8), v (1, 1, 2, 8), causal=True"),
        ("groups overwritten", "k v", "groups-overwritten", "q (1, 2, 1, 8), k (1, 1, 1, 8)"),
        ("new pattern", "q k v", "dropout-pattern", "dropout=0.25"),
        ("dA not dropped", "q k", "dropout-forgotten", "dropout=0.25"),
        ("partial tile", "q k v", "partial-tile", "q (1, 1, 1, 8)"),
        ("swapped", "q k", "gradients-swapped", "q (1, 1, 2, 8)"),
        ("strides ignored", "q k v", "strides-ignored", "swapped axes"),
        ("narrow sum", "v", "half-precision-sum", "q (1, 1, 1, 8)"),
    ],
)
def test_a_fault_is_named_and_reduced(fault, wrong, diagnosis, smallest):
    report = check_attention(*tiled(fault), **QUICK)
    assert (report.wrong, names(report)) == (wrong.split(), [diagnosis])
    assert smallest in report.failures[0].case


def test_the_smallest_input_reproduces_the_failure():
    forward, backward = tiled("mask ignored")
    arguments = check_attention(forward, backward, **QUICK).failures[0].arguments
    dout = arguments.pop("dout")
    dv = backward(dout, *(arguments[name] for name in "qkv"), *forward(**arguments), causal=True)[2]
    assert not np.allclose(dv, reference.attention_backward(dout, reference.attention_forward(**arguments)).dV, 0.01)


def test_a_narrow_sum_in_a_half_precision_kernel_shows_on_long_inputs():
    report = check_attention(*tiled("narrow sum"), **QUICK | {"dtypes": np.float16})
    assert (report.wrong, names(report)) == (["v"], ["half-precision-sum"])


def test_dropout_must_drop():
    report = check_attention(*tiled("dropout does nothing"), **QUICK)
    assert report.wrong[0] == "out"
    assert "dropped 0% of the weights" in str(report).replace("\n ", "")


def test_a_stated_length_multiple_is_kept_to():
    report = check_attention(*tiled("partial tile"), length_multiple=32, dtypes="float32", head_sizes=8)
    report.assert_ok()
    assert "lengths that are not multiples of 32" in report.not_tried


def test_it_finds_the_known_faults_of_pytorchs_cpu_attention():
    report = check_attention(torch.nn.functional.scaled_dot_product_attention, dtypes=[torch.float32, torch.bfloat16])
    report.assert_ok()
    if torch.__version__.startswith("2.13"):
        assert {case.name for case in report.hard_cases if not case.ok} >= {
            "a bias of the lowest finite number on every key",
            "a bias of -1e9 on every key",
            "scores of 1e8",
            "causal with scale 0",
            "causal with scale -1",
            "a rounded output in the row term",
            "a NaN in a query",
            "NaN in a padded key",
        }


def test_rounding_of_a_saved_lse_is_no_fault():
    check_attention(torch.nn.functional.scaled_dot_product_attention, **QUICK | {"head_sizes": 32}).assert_ok()


def test_every_option_and_hard_case_passes_on_the_reference():
    state = torch.get_rng_state()
    report = check_attention(functools.partial(attngrad.attention, backend="reference"), dtypes="bfloat16", strict=True)
    report.assert_ok()
    assert report.findings.keys() == {"out", "lse", "q", "k", "v", "bias", "sinks"}
    assert len(report.hard_cases) == 16
    assert torch.equal(state, torch.get_rng_state())


def test_hard_cases_count_only_when_strict():
    lenient, strict = (check_attention(*tiled(), dtypes="float32", head_sizes=8, strict=s) for s in (False, True))
    assert lenient.ok
    assert not strict.ok
    assert strict.wrong == []
    assert "scores of 1e8" in str(strict)  # one saved lse cannot hold them


def test_numpy_gradients_of_bias_and_sinks_are_checked():
    def forward(q, k, v, bias=None, sinks=None):
        return reference.attention_forward(q, k, v, bias=bias, sinks=sinks).O

    def backward(dout, q, k, v, **options):
        back = reference.attention_backward(dout, reference.attention_forward(q, k, v, **options))
        return {"dq": back.dQ, "dk": back.dK, "dv": back.dV, "dbias": back.dS, "dsinks": back.dsinks}

    report = check_attention(forward, backward, **QUICK)
    assert report.wrong == ["bias"]
    assert "broadcast tables" in report.failures[0].case


@pytest.mark.parametrize("stated", [{"scale": "temperature"}, {"temperature": "scale"}])
def test_the_users_layout_and_names(stated):
    def forward(q, k, v, temperature, is_causal=False, block=64):
        assert q.shape[-1] == 8
        return plain(*(x.transpose(1, 2) for x in (q, k, v)), is_causal, temperature).transpose(1, 2)

    report = check_attention(forward, layout="BSHD", names=stated, **QUICK)
    report.assert_ok()
    assert "parameter block: not recognised, so left at its default" in report.not_tried
    assert any(line.startswith("grouped heads: forward raised RuntimeError") for line in report.not_tried)


def test_a_function_may_write_into_its_arguments():
    check_attention(lambda q, k, v: plain(q.mul_(8**-0.5), k, v, scale=1.0), **QUICK).assert_ok()


@pytest.mark.parametrize(("fault", "diagnoses"), [(None, []), ("mask ignored", ["mask-ignored"])])
def test_a_function_that_is_always_causal(fault, diagnoses):
    forward, backward = tiled(fault)
    report = check_attention(
        lambda q, k, v: forward(q, k, v, causal=True),
        lambda dout, q, k, v, out, lse: backward(dout, q, k, v, out, lse, causal=True),
        dtypes="float32",
        head_sizes=8,
    )
    assert (report.ok, names(report)) == (fault is None, diagnoses)
    assert "attention without a causal mask: the function always applies one" in report.not_tried


def test_the_options_of_an_autograd_function_are_read_from_its_forward():
    class Forgetful(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, causal, sm_scale):
            ctx.save_for_backward(q, k, v)
            ctx.scale = sm_scale
            return plain(q, k, v, causal, sm_scale)

        @staticmethod
        def backward(ctx, dout):
            _, gradients = torch.autograd.functional.vjp(
                functools.partial(plain, scale=ctx.scale), ctx.saved_tensors, dout
            )
            return *gradients, None, None

    assert names(check_attention(Forgetful.apply, **QUICK)) == ["mask-ignored"]


@pytest.mark.parametrize(("on_keys", "wrong"), [(lambda k: k, []), (jax.lax.stop_gradient, ["k"])])
def test_jax(on_keys, wrong):
    @jax.jit
    def forward(q, k, v):
        return jax.nn.softmax(q @ on_keys(k).T / 8**0.5) @ v

    stated = {"library": "jax", "layout": "ld", "length_multiple": 512, "head_sizes": 8}  # few shapes to compile
    report = check_attention(forward, **stated, dtypes="float32", skip=["hard cases", "unequal lengths"])
    assert (report.ok, report.wrong) == (not wrong, wrong)
    with jax.enable_x64(False), pytest.raises(ValueError, match="set jax_enable_x64"):
        check_attention(forward, **stated, dtypes="float64")


def test_plain_tables():
    def forward(q, k, v, causal=False):
        assert q.ndim == 2
        return plain(q, k, v, causal)

    check_attention(forward, layout="ld", dtypes="float32").assert_ok()


def test_a_function_may_refuse_what_was_not_stated():
    def fussy(q, k, v):
        assert q.dtype == torch.float32, "float32 only"
        assert q.shape[-1] == 64
        return plain(q, k, v)

    report = check_attention(fussy)
    report.assert_ok()
    assert "float64: forward raised AssertionError: float32 only" in "\n".join(report.not_tried)
    assert not check_attention(fussy, dtypes=["float32", "float16"], head_sizes=64).ok


def test_a_crash_on_an_admitted_length_is_not_ok():
    report = check_attention(lambda q, k, v: plain(q.unflatten(2, (-1, 64)).flatten(2, 3), k, v), **QUICK)
    assert (report.ok, report.wrong, report.undecided) == (False, [], ["calls"])


def test_a_wrong_output_gets_no_diagnosis_of_its_gradients():
    report = check_attention(lambda q, k, v: plain(q, k, v, scale=1.0), **QUICK)
    assert (report.wrong[0], report.diagnoses) == ("out", [])


@pytest.mark.parametrize(
    ("forward", "stated", "message"),
    [
        (lambda q, k, v, tau: q, {}, "forward needs tau"),
        (plain, {"names": {"scale": "tau"}}, "names has 'tau'"),
        (plain, {"names": {"heat": "tau"}}, "one must be among"),
        (plain, {"layout": "bhl"}, "layout is 'bhl'"),
        (plain, {"dtypes": ["int8"]}, "dtypes has 'int8'"),
        (plain, {"head_sizes": [0]}, "head_sizes has 0"),
        (plain, {"skip": "casual"}, "skip has"),
        (plain, {"device": "abacus"}, "device is 'abacus'"),
        (plain, {"library": "numpy"}, "needs its backward"),
        (tiled()[0], {}, "ran on no input"),
        ("plain", {}, "forward is a str"),
    ],
)
def test_bad_arguments(forward, stated, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_attention(forward, **stated)
