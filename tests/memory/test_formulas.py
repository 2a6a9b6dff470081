import pytest

from attngrad.memory import GPTShape, account

MB = 10**6
TEXTBOOK = GPTShape(layers=3, heads=8, width=1000, textbook=True)
GPT3 = GPTShape(layers=96, heads=96, width=12288, dropout=True, textbook=True)
MT_NLG = GPTShape(layers=105, heads=128, width=20480, dropout=True, textbook=True)


def block_bytes(shape, **options):
    return account(shape, **options).by_layer["blocks"] / shape.layers


def test_mixed_precision_adam_takes_16_bytes_a_parameter():
    ledger = account(7e9)
    assert (ledger.weights, ledger.gradients, ledger.optimizer, ledger.peak) == (14e9, 14e9, 84e9, 112e9)


@pytest.mark.parametrize(
    ("precision", "optimizer", "each"),
    [
        ("fp32", "adam", 16),
        ("autocast", "adamw", 16),
        ("bf16", "adamw", 8),
        ("fp32", "momentum", 12),
        ("fp32", "sgd", 8),
        ("mixed", "sgd", 8),
        ("mixed", "adam8bit", 10 + 8 / 256),
    ],
)
def test_bytes_a_parameter(precision, optimizer, each):
    assert account(2**20, precision=precision, optimizer=optimizer).peak == each * 2**20


def test_the_textbook_block():
    options = {"batch": 4, "length": 1000}
    plain = account(TEXTBOOK, attention="plain", **options)
    sizes = {entry.name: entry.nbytes for entry in plain.entries}
    assert (sizes["Q"], sizes["A"]) == (8 * MB, 64 * MB)
    assert plain.changed(length=2000).by_kind["attention weights"] == 4 * plain.by_kind["attention weights"]
    assert block_bytes(TEXTBOOK, attention="plain", **options) == 192 * MB
    assert block_bytes(TEXTBOOK, attention="fused", **options) == 128 * MB
    assert block_bytes(TEXTBOOK, recompute=True, **options) == 8 * MB
    assert plain.changed(recompute=True).at_peak["recomputed layer"] == 192 * MB


def test_recomputation_raises_three_units_of_work_to_four():
    assert account(GPTShape(12, 8, 1000, vocab=1), recompute=True).extra_arithmetic == pytest.approx(1 / 3, abs=1e-5)
    assert account(TEXTBOOK).extra_arithmetic == 0


def test_korthikanti_formulas():
    s, b, h, a, t = 2048, 3, GPT3.width, GPT3.heads, 8

    def units(**options):
        return pytest.approx(block_bytes(GPT3, batch=b, length=s, **options) / (s * b * h), rel=1e-12)

    assert units(attention="plain") == 34 + 5 * a * s / h
    assert units(attention="plain", tensor_parallel=t) == 10 + 24 / t + 5 * a * s / (h * t)
    assert units(attention="plain", tensor_parallel=t, sequence_parallel=True) == (34 + 5 * a * s / h) / t
    assert units(attention="fused", tensor_parallel=t, sequence_parallel=True) == 34 / t
    assert units(recompute=True) == units(recompute=True, tensor_parallel=t).expected == 2


@pytest.mark.parametrize(("shape", "percent"), [(GPT3, 70), (MT_NLG, 65)])
def test_selective_recomputation_saves(shape, percent):
    kept = block_bytes(shape, length=2048, attention="fused") / block_bytes(shape, length=2048, attention="plain")
    assert round(100 * (1 - kept)) == percent


@pytest.mark.parametrize(
    ("parameters", "devices", "printed"),
    [
        (7.5e9, 4, "52.5 41.3 30"),
        (7.5e9, 64, "31.4 16.6 1.88"),
        (7.5e9, 1024, "30.1 15.1 0.12"),
        (128e9, 4, "896 704 512"),
        (128e9, 64, "536 284 32"),
        (128e9, 1024, "513 257 2"),
    ],
)
def test_zero_table(parameters, devices, printed):
    for stage, figure in enumerate(printed.split(), 1):
        last_digit = 10.0 ** -len(figure.partition(".")[2])
        assert abs(account(parameters, zero=stage, devices=devices).peak / 1e9 - float(figure)) < last_digit
    assert account(parameters, zero=0, devices=devices).peak == 16 * parameters


def test_lora_trains_only_its_adapters():
    shape = GPTShape(layers=3, heads=4, width=128, vocab=50)
    full, lora = account(shape), account(shape, lora_rank=2, lora_targets="Wq, Wv")
    adapters = 3 * 2 * 2 * (128 + 128)
    assert (lora.state.trainable, lora.gradients, lora.optimizer) == (adapters, 4 * adapters, 8 * adapters)
    assert lora.weights == full.weights + 4 * adapters
    matrices = 3 * 12 * 128**2
    assert lora.changed(quantize=4).weights == lora.weights - matrices * (2 - 1 / 2 - 1 / 64 - 4 / 64 / 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GPTShape(2, 7, 100), "7 heads do not divide"),
        (lambda: GPTShape(0, 2, 100), "layers is 0"),
        (lambda: account(1e30), "parameters is 1e"),
        (lambda: account(float("nan")), "parameters is nan"),
        (lambda: account(1e9, batch=-1), "batch is -1"),
        (lambda: account(1e9, length=2.5), "length is 2.5"),
        (lambda: account(1e9, length=10**400), "length is 1000"),
        (lambda: account(1e9, precision="fp4"), "precision is 'fp4'"),
        (lambda: account(1e9, quantize=4), "LoRA rank"),
        (lambda: account(1e9, lora_rank=4), "model's shape"),
        (lambda: account(TEXTBOOK, lora_rank=4, lora_targets=["q_proj"]), "this model has Wq"),
        (lambda: account(TEXTBOOK, tensor_parallel=3), "do not divide 8 heads"),
        (lambda: account(GPTShape(2, 8, 64, kv_heads=2), tensor_parallel=4), "do not divide 2 key-value heads"),
        (lambda: account(GPTShape(2, 8, 64, positions=64)).changed(length=65), "has 64 positions"),
        (lambda: account(TEXTBOOK, sequence_parallel=True), "tensor-parallel"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
