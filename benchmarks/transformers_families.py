"""Holds attngrad to `eager` on a small random model of every family in transformers that can be built that way.

python benchmarks/transformers_families.py [FAMILY ...]

Prints one line a family, and exits with 1 if any differs. Each runs in a forked process, so this needs Linux or macOS.
"""

import collections
import gc
import inspect
import multiprocessing
import sys
import warnings

import tiny_models
import torch
import transformers

import attngrad.transformers
from attngrad.transformers import attention

TOLERANCE = 1e-3  # relative; float32 models differ by about 1e-6 a layer, and by a wrong mask from 1e-2 up
SECONDS = 240
DOCUMENTS = (5, 1, 7)


def tensors(output):
    values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    return [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point() and x.requires_grad]


def trained(model, inputs):
    """The outputs at real tokens, and every parameter's gradient."""
    torch.manual_seed(0)  # some models mask patches at random
    outputs = tensors(model(**inputs))
    real = inputs.get("attention_mask")
    outputs = [x[real.bool()] if real is not None and x.shape[:2] == real.shape else x for x in outputs]
    out = torch.cat([x.nan_to_num(0, 0, 0).flatten() for x in outputs])
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(out, parameters, dout, materialize_grads=True)
    return [out.detach(), torch.cat([gradient.flatten() for gradient in gradients])]


def left_padded(inputs):
    return {name: inputs[name].flip(1) for name in ("input_ids", "attention_mask")}


@torch.no_grad()
def generated(model, inputs, **settings):
    settings |= {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return [torch.stack(model.generate(**left_padded(inputs), **settings).logits).nan_to_num(0, 0, 0)]


@torch.no_grad()
def leak(model, **marks):
    """How far the last of three packed documents moves when the first two change, with the default cache."""
    ids = tiny_models.tokens(1)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    others = torch.cat([ids[:, : -DOCUMENTS[-1]] + 1, ids[:, -DOCUMENTS[-1] :]], 1)
    first, second = (model(input_ids=x, position_ids=positions, **marks)[0] for x in (ids, others))
    if first.shape[:2] != ids.shape:
        raise ValueError("the output is not one row a token")
    return distance([first[:, -DOCUMENTS[-1] :]], [second[:, -DOCUMENTS[-1] :]])


def packing(model):
    if leak(model) < 1e-5:
        return "apart"
    ends, longest = torch.tensor([0, *DOCUMENTS]).cumsum(0).int(), max(DOCUMENTS)
    marks = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}
    return "needs cu_seq_lens" if leak(model, **marks) < 1e-5 else "mixed"


def distance(ours, eager):
    return max(float(((a - b).norm() / b.norm()).nan_to_num(1)) for a, b in zip(ours, eager, strict=True))


def runnable(family, name):
    """The first recipe and inputs on which `eager` runs."""
    faults = []
    for recipe in tiny_models.RECIPES:
        try:
            model = tiny_models.build(family, name, recipe, "eager")
            candidates = list(tiny_models.candidate_inputs(model))
        except Exception as error:
            faults.append(repr(error))
            continue
        if not candidates:
            raise LookupError("takes none of the inputs")
        for inputs in candidates:
            try:
                if all(x.isfinite().all() for x in trained(model, inputs)):
                    return recipe, model, inputs
            except Exception as error:
                faults.append(repr(error))
    raise LookupError(faults[0] if faults else "gives no finite result")


def judge(family, name):
    """A verdict and its details."""
    if not tiny_models.has_attention(name):
        return "no attention", ""
    try:
        recipe, eager, inputs = runnable(family, name)
    except LookupError as error:
        return "not built", str(error)[:160]
    calls, attend = [], attention.attend
    attention.attend = lambda *arguments: calls.append(None) or attend(*arguments)
    checks = {"training": lambda model: trained(model, inputs)}
    if eager.can_generate() and "input_ids" in inputs and "pixel_values" not in inputs:
        checks["generation"] = lambda model: generated(model, inputs)
        checks["static cache"] = lambda model: generated(model, inputs, cache_implementation="static")
    errors = {}
    try:
        ours = tiny_models.build(family, name, recipe, "attngrad")
        for check, run in checks.items():
            try:
                expected = run(eager)
            except Exception:  # the family itself lacks it
                continue
            errors[check] = distance(run(ours), expected)
            if errors[check] > TOLERANCE and check != "training" and eager._supports_sdpa:
                # Recurrent layers may read left padding, where eager and sdpa disagree.
                expected = run(tiny_models.build(family, name, recipe, "sdpa"))
                del errors[check]
                errors[f"{check} against sdpa"] = distance(run(ours), expected)
    except Exception as error:
        refused = "attngrad does not support" in str(error)
        return "refused" if refused else "DIFFERS", repr(error)[:300]
    details = [f"{check} {error:.0e}" for check, error in errors.items()]
    if calls and "input_ids" in inputs and "position_ids" in inspect.signature(ours.forward).parameters:
        try:
            details.append(f"packing {packing(ours)}")
        except Exception as error:
            details.append("packing " + ("refused by the model" if "packed" in str(error) else "untried"))
    return "DIFFERS" if max(errors.values()) > TOLERANCE else "same" if calls else "bypasses", ", ".join(details)


def judge_apart(family, name):
    """In a process of its own, so that a hang or a huge allocation costs one family."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(judge, (family, name)).get(SECONDS)
        except multiprocessing.TimeoutError:
            return "not built", f"took over {SECONDS} s"
        except Exception as error:  # such as a class that the installed packages cannot import
            return "not built", repr(error)[:160]


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    attngrad.transformers.register()
    families, verdicts = tiny_models.families(), collections.defaultdict(list)
    judge("llama", families["llama"])  # loads what every family needs, once
    gc.freeze()  # or each child copies the whole heap
    for family in sys.argv[1:] or families:
        verdict, details = judge_apart(family, families[family])
        verdicts[verdict].append(family)
        print(f"{family:32} {verdict:10} {details}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for verdict, names in verdicts.items():
        print(f"{verdict} ({len(names)}): {', '.join(names)}")
    return int("DIFFERS" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
