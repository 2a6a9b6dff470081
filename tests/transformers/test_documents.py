"""Packed batches, held to their documents run one at a time."""

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache, StaticCache

from attngrad.transformers import notices
from tests.transformers.tiny import VOCABULARY, assert_same, build, outputs, results, with_gradients

LENGTHS = [5, 1, 8, 3]
DOCUMENTS = torch.randint(3, VOCABULARY, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0)).split(LENGTHS)
DECODERS = ["gpt2", "gptj", "llama", "gemma2", "gpt_oss", "llama4_text"]


def packed(documents=DOCUMENTS, **marks):
    features = [{"input_ids": document.tolist()} for document in documents]
    return {name: x for name, x in DataCollatorWithFlattening(**marks)(features).items() if name != "labels"}


def one_at_a_time(name):
    model = build(name, "eager")
    return with_gradients(model, torch.cat([outputs(model, input_ids=x[None]) for x in DOCUMENTS], 1))


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_position_ids_keep_documents_apart(name, use_cache):
    assert_same(results(build(name), **packed(), use_cache=use_cache), one_at_a_time(name))


@pytest.mark.filterwarnings("ignore:.*not accelerated")
@pytest.mark.parametrize("name", ["doge", "gpt_neo"])
def test_in_models_that_read_the_table_too(name):
    assert_same(results(build(name), **packed(), use_cache=True), one_at_a_time(name))


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize("marks", ["return_flash_attn_kwargs", "return_seq_idx"])
@pytest.mark.parametrize("name", ["llama", "modernbert"])
def test_other_marks_need_no_position_ids(name, marks):
    """Rotary embeddings depend on distances alone."""
    assert_same(results(build(name), **packed(return_position_ids=False, **{marks: True})), one_at_a_time(name))


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "bert", "modernbert"])
def test_rows_that_are_packed_and_padded(name):
    rows = packed(DOCUMENTS[:2]), packed(DOCUMENTS[2:])
    inputs = {
        key: torch.nn.utils.rnn.pad_sequence([row[key][0] for row in rows], batch_first=True)
        for key in ("input_ids", "position_ids")
    }
    ours = results(build(name), **inputs, attention_mask=(inputs["input_ids"] != 0).long())
    assert_same(ours | {"out": ours["out"][None]}, one_at_a_time(name))


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", ["gptj", "llama", "gemma2", "llama4_text"])
@torch.no_grad()
def test_documents_stay_apart_in_the_cache(name, static):
    model, inputs = build(name), packed()
    cache = StaticCache(model.config, max_cache_len=20) if static else DynamicCache(config=model.config)
    pieces = zip(*(inputs[key].split([6, 2, 1, 4, 2, 1, 1], 1) for key in ("input_ids", "position_ids")), strict=True)
    ours = [model(ids, position_ids=positions, cache=cache).logits for ids, positions in pieces]
    eager = build(name, "eager")
    assert_same({"out": torch.cat(ours, 1)}, {"out": torch.cat([eager(x[None]).logits for x in DOCUMENTS], 1)})


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


@pytest.mark.parametrize(
    ("static", "sizes"), [(False, [7, 1]), (True, [5, 1, 1, 1])], ids=["in a prompt", "a token at a time"]
)
@torch.no_grad()
def test_compiled_code_marks_the_cache_too(static, sizes):
    model, inputs = build("llama", num_hidden_layers=1), packed([DOCUMENTS[0], DOCUMENTS[3]])
    cache = StaticCache(model.config, max_cache_len=9) if static else DynamicCache(config=model.config)
    runs = [model, *[compiled(model)] * 3] if static else [compiled(model), model]
    pieces = zip(runs, inputs["input_ids"].split(sizes, 1), inputs["position_ids"].split(sizes, 1), strict=True)
    *_, last = [run(ids, position_ids=positions, cache=cache).logits for run, ids, positions in pieces]
    assert_same({"out": last}, {"out": model(DOCUMENTS[3][None]).logits[:, -1:]})


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["plain", "compiled"])
@torch.no_grad()
def test_cached_tokens_without_positions_are_no_earlier_document(wrap):
    def run(model, wrap):
        cache = DynamicCache(config=model.config)
        wrap(model)(DOCUMENTS[0][None], cache=cache)
        return {"out": model(DOCUMENTS[3][None], position_ids=torch.arange(2, 5)[None], cache=cache).logits}

    ours, eager = (build("llama", name, num_hidden_layers=1) for name in ("attngrad", "eager"))
    assert_same(run(ours, wrap), run(eager, lambda model: model))


@pytest.mark.parametrize("how", ["position ids", "seq_idx", "lengths, compiled"])
@torch.no_grad()
def test_layers_that_mix_tokens_outside_attention_are_told_of_once(how, monkeypatch, recwarn):
    monkeypatch.setattr(notices, "_warned", set())
    model = build("minimax")
    model(**packed(DOCUMENTS[:1]))
    build("gemma2")(**packed())
    assert not notices._warned
    inputs = packed(return_seq_idx=how == "seq_idx", return_flash_attn_kwargs="lengths" in how)
    if "compiled" in how:
        model = build("llama", num_hidden_layers=1)
        model.config.layer_types = ["linear_attention"]
        model = compiled(model)
    for _ in range(2):
        model(**inputs, use_cache=False)
    assert sum("(linear_attention) that mix or select tokens" in str(it.message) for it in recwarn) == 1


def test_so_are_embeddings_that_read_their_neighbours(monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())
    with pytest.warns(UserWarning, match="trigram embeddings"):
        build("mobilebert", embedding_size=8, intra_bottleneck_size=16)(**packed())


SOURCE = torch.randn(1, sum(LENGTHS), 24, generator=torch.Generator().manual_seed(1))  # as long as the target
REAL = (torch.arange(sum(LENGTHS)) < 9).long()[None]
PADDED = {"attention_mask": REAL, "position_ids": (REAL.cumsum(1) - 1) * REAL}


@pytest.mark.parametrize("source_mask", [None, REAL], ids=["whole", "padded"])
@pytest.mark.parametrize("name", ["bert", "gpt2"])
@torch.no_grad()
def test_the_marks_of_a_target_say_nothing_of_its_source(name, source_mask):
    ours, eager = (build(name, x, is_decoder=True, add_cross_attention=True) for x in ("attngrad", "eager"))
    source = {"encoder_hidden_states": SOURCE, "encoder_attention_mask": source_mask}
    apart = torch.cat([outputs(eager, input_ids=x[None], **source) for x in DOCUMENTS], 1)
    assert_same({"out": outputs(ours, **packed(), **source)}, {"out": apart})
    inputs = packed() | PADDED | source
    assert_same({"out": outputs(ours, **inputs)}, {"out": outputs(eager, **inputs)})


@pytest.mark.parametrize("name", ["bart", "t5", "t5gemma"])
def test_the_padding_of_a_source_begins_no_document_in_its_target(name):
    inputs = packed() | PADDED | {"decoder_input_ids": packed()["input_ids"].flip(1)}
    assert_same(results(build(name), **inputs), results(build(name, "eager"), **inputs))


@pytest.mark.parametrize("mark", ["position_ids", "decoder_position_ids", "seq_idx"])
@pytest.mark.parametrize("name", ["bart", "t5", "t5gemma"])
def test_documents_that_would_meet_in_cross_attention_are_refused(name, mark):
    inputs = packed(return_seq_idx=True)
    ids = inputs["input_ids"]
    with pytest.raises(ValueError, match=f"^{mark} marks several documents.*cross-attention"):
        build(name)(ids, decoder_input_ids=ids, **{mark: inputs[mark.removeprefix("decoder_")]})


@pytest.mark.filterwarnings("ignore:.*not accelerated")
@pytest.mark.parametrize(
    ("name", "option", "mark"),
    [
        *((name, "return_position_ids", "position_ids") for name in ("bloom", "mpnet", "deberta-v2")),
        ("gpt_neo", "return_seq_idx", "seq_idx"),
        ("bloom", "return_flash_attn_kwargs", "cu_seq_lens_q"),
    ],
)
def test_documents_that_would_meet_in_a_models_own_attention_are_refused(name, option, mark):
    model, marks = build(name), {"return_position_ids": False, option: True}
    with pytest.raises(ValueError, match=f"^{mark} marks several documents.*code of its own"):
        model(**packed(**marks))
    one = packed(DOCUMENTS[:1], **marks)
    assert_same(results(model, **one), results(build(name, "eager"), **one))


def test_other_implementations_are_left_alone():
    model = build("modernbert")
    model.set_attn_implementation("eager")
    assert_same(results(model, **packed()), results(build("modernbert", "eager"), **packed()))


def test_lengths_that_are_not_cumulative_are_refused():
    lengths = torch.tensor(LENGTHS)
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        build("llama")(packed()["input_ids"], cu_seq_lens_q=lengths, cu_seq_lens_k=lengths)
