"""Everything that needs a GPU, in under eight minutes: conformance, the memory ledger and speed.

python -m benchmarks.gpu                # all three; exits 1 if a test fails, a target is missed or time runs out
python -m benchmarks.gpu speed          # one part, with no time limit
python -m benchmarks.gpu --rehearse     # with no GPU: tiny sizes in Triton's interpreter, whose times mean nothing
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attngrad
from attngrad import memory
from attngrad.bench import Case, interleaved
from attngrad.units import format_bytes

REHEARSAL = not torch.cuda.is_available()
DEVICE = "cpu" if REHEARSAL else "cuda"
ROOT = Path(__file__).parents[1]
# Compiling takes most of the time, so all that compiles runs side by side. Then the timings have the GPU alone.
SECONDS_SIDE_BY_SIDE, SECONDS_ALONE = 290, 170

TOKENS, WIDTH = 16_384, 2_048  # of every timed batch
CALLS = 1 if REHEARSAL else 4  # between waits for the GPU, so that launches overlap kernels as they do in a model
TARGETS = {"flash": 1.2, "flex": 1.0, "cudnn": 0.85}  # their time over ours
DROPOUT_TARGET = 2.0  # against the fastest peer
AGREEMENT = 0.02  # of each result with a peer's, in relative L2 distance; bfloat16 rounding alone gives about 0.005


def conformance():
    workers = min(len(os.sched_getaffinity(0)), 16)
    tests = ["tests/conformance", "tests/gpu", "-k", "(triton or gpu) and not compiles"]
    if REHEARSAL:
        tests = ["tests/conformance", "-k", "triton and by_hand"]
    elif importlib.util.find_spec("xdist"):
        tests += ["-n", str(workers)]
    else:
        workers = 1
    share = {"TRITON_SHARE": str(workers / 100), "OMP_NUM_THREADS": "1"}  # each case compiles its own kernels
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests]
    return subprocess.run(command, cwd=ROOT, env=share | dict(os.environ)).returncode == 0


def ledger():
    import transformers

    import attngrad.transformers

    attngrad.transformers.register()
    batch, length, width, vocab = (1, 32, 64, 256) if REHEARSAL else (4, 2048, 1024, 32_000)
    sizes = {"hidden_size": width, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": vocab}
    llama = transformers.LlamaConfig(**sizes, num_key_value_heads=2, intermediate_size=3 * width)
    gpt2 = transformers.GPT2Config(**sizes, n_positions=length, bos_token_id=0, eos_token_id=0)
    for config, precision, attention in (llama, "bf16", "fused"), (llama, "bf16", "sdpa"), (gpt2, "autocast", "fused"):
        plan = {"batch": batch, "length": length, "precision": precision, "attention": attention}
        predicted = memory.account(config, **plan, target=DEVICE).peak
        real = real_peak(config, **plan)
        found = f"allocator {format_bytes(real)}, error {predicted / real - 1:+.1%}" if real else "no allocator here"
        print(f"{config.model_type} {precision} {attention}: ledger {format_bytes(predicted)}, {found}")
    return True


def real_peak(config, batch, length, precision, attention):
    """Of a second training step, when the optimizer's state exists."""
    import transformers

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    name = "attngrad" if attention == "fused" else attention
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name, dtype=dtype)
    optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters())
    ids = torch.randint(config.vocab_size, (batch, length), device=DEVICE)
    for _ in range(2):
        if not REHEARSAL:
            torch.cuda.reset_peak_memory_stats()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return None if REHEARSAL else torch.cuda.max_memory_allocated()


def cases(head_size):
    def sized(length, **options):
        case = Case(TOKENS // length, WIDTH // head_size, length, head_size, dtype="bfloat16", **options)
        return replace(case, batch=1, heads=1, length=length // 128) if REHEARSAL else case

    lengths = (4_096,) if REHEARSAL else (1_024, 4_096, 16_384)
    extras = {"window": 4 if REHEARSAL else 512}, {"documents": 8 if REHEARSAL else 512}, {"softcap": 30.0}
    plain = [sized(length, causal=causal) for length in lengths for causal in (False, True)]
    return plain + [sized(4_096, causal=True, dropout=0.1, **extra) for extra in extras]


def ours(case):
    options = case.options()
    if case.documents:
        options["segments"] = torch.as_tensor(options["segments"], device=DEVICE)
    return partial(attngrad.attention, backend="triton", **options)


def through_sdpa(backend, case):
    mask = torch.as_tensor(case.visible(), device=DEVICE) if case.needs_mask else None

    def attend(q, k, v):
        with sdpa_kernel(backend):
            causal = case.causal and mask is None
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, case.dropout, causal)

    return attend


def through_flex(case):
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    causal = lambda batch, head, query, key: key <= query  # noqa: E731
    blocks = create_block_mask(causal, None, None, case.length, case.length, DEVICE) if case.causal else None
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def through_flash_operator(case):
    """The operator under PyTorch's flash back end, which takes the windows and documents that its function cannot."""
    ids = torch.as_tensor(case.document_ids()) if case.documents else torch.zeros(case.length, dtype=torch.int64)
    lengths = ids.bincount().repeat(case.batch)
    starts, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(DEVICE, torch.int32), int(lengths.max())
    window = {} if case.window is None else {"window_size_left": case.window, "window_size_right": 0}

    def attend(q, k, v):
        packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        arguments = starts, starts, longest, longest, case.dropout, case.causal, False
        out = torch.ops.aten._flash_attention_forward(*packed, *arguments, **window)[0]
        return out.unflatten(0, (case.batch, case.length)).transpose(1, 2)

    return attend


def through_formula(case):
    """No fused kernel of PyTorch's has both a soft cap and dropout."""
    hidden = ~torch.as_tensor(case.visible(), device=DEVICE)

    def attend(q, k, v):
        scores = case.softcap * torch.tanh(q @ k.mT * (case.head_size**-0.5 / case.softcap))
        return torch.dropout(scores.masked_fill(hidden, -torch.inf).softmax(-1), case.dropout, True) @ v

    return attend if REHEARSAL else torch.compile(attend, dynamic=False)


def peers(case):
    if case.softcap:
        return {"compiled formula": through_formula}
    fused = {
        "cudnn": partial(through_sdpa, SDPBackend.CUDNN_ATTENTION),
        "efficient": partial(through_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    }
    if case.needs_mask:
        return {"flash operator": through_flash_operator} | fused
    return {"flash": partial(through_sdpa, SDPBackend.FLASH_ATTENTION), "flex": through_flex} | fused


def prepare(case):
    """A forward and backward pass of ours and of each peer that runs, after a first call, with that call's results."""
    shape = (case.batch, case.length, case.heads, case.head_size)  # as a model's projections lie
    *inputs, dout = (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).transpose(1, 2) for _ in range(4))
    inputs = [x.requires_grad_() for x in inputs]

    def step(attend):
        out = attend(*inputs)
        return out.detach(), *torch.autograd.grad(out, inputs, dout)

    steps = {"attngrad": partial(step, ours(case))}
    results = {"attngrad": steps["attngrad"]()}
    for name, build in peers(case).items():
        try:
            peer = partial(step, build(case))
            results[name], steps[name] = peer(), peer
        except RuntimeError as error:
            print(f"  {name} cannot run: {str(error).strip().splitlines()[0][:100]}")
    return steps, results


def repeated(step):
    for _ in range(CALLS):
        step()
    if not REHEARSAL:
        torch.cuda.synchronize()


def time_case(case):
    print(case)
    steps, results = prepare(case)
    timings = interleaved({name: partial(repeated, step) for name, step in steps.items()}, 0 if REHEARSAL else 1.0)
    fastest_peer = min(steps.keys() - {"attngrad"}, key=timings.median, default=None)
    targets = {} if REHEARSAL else {fastest_peer: DROPOUT_TARGET} if case.dropout else TARGETS
    fine = targets.keys() <= steps.keys()
    for name in steps:
        seconds, ratio = timings.median(name) / CALLS, timings.ratio(name, "attngrad")
        line = f"  {name:<17}{seconds * 1e3:9.3f} ms {case.operations / seconds / 1e12:5.0f} TFLOP/s {ratio:6.2f}× ours"
        if name in targets:
            fine &= ratio >= targets[name]
            line += f"  target {targets[name]}× {'met' if ratio >= targets[name] else 'MISSED'}"
        if not case.dropout:  # each library draws its own pattern
            pairs = zip(results["attngrad"], results[name], strict=True)
            distance = torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max()
            if not distance < AGREEMENT:
                fine, line = False, f"{line}  RESULTS DIFFER by {distance:.2g}"
        print(line, flush=True)
    return fine


def speed(head_sizes):
    return all([time_case(case) for size in head_sizes for case in cases(size)])  # noqa: C419 (times every case)


def warm(head_sizes):
    """Fills the compilers' caches on disk."""
    for size in head_sizes:
        for case in cases(size):
            prepare(case)
    return True


def run_side_by_side(parts, seconds):
    """Runs each part in a process of its own, and stops those that outlast `seconds`."""
    deadline, fine = time.monotonic() + seconds, True
    with contextlib.ExitStack() as stack:
        started = {}
        for part in parts:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, "-u", "-m", "benchmarks.gpu", *part.split(), *["--rehearse"] * REHEARSAL]
            process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
            stack.callback(stop, process)
            started[part] = process, log
        for part, (process, log) in started.items():
            try:
                verdict = "done" if process.wait(deadline - time.monotonic()) == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                stop(process)
                verdict = f"STOPPED after {seconds} s"
            if not part.startswith("warm"):  # whatever fails there fails again when it is timed
                log.seek(0)
                print(f"\n== {part}: {verdict}\n{log.read()}", flush=True)
                fine &= verdict == "done"
    return fine


def stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # with the workers that it started
        process.wait()


def everything(head_sizes):
    machine = "Triton's interpreter" if REHEARSAL else torch.cuda.get_device_name()
    print(f"{machine}, PyTorch {torch.__version__}, Triton {importlib.import_module('triton').__version__}")
    warming = [f"warm --head-sizes {size}" for size in head_sizes if not REHEARSAL]
    checked = run_side_by_side(["conformance", "ledger", *warming], SECONDS_SIDE_BY_SIDE)
    return run_side_by_side([f"speed --head-sizes {' '.join(map(str, head_sizes))}"], SECONDS_ALONE) and checked


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["conformance", "ledger", "speed", "warm"])
    parser.add_argument("--head-sizes", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse != REHEARSAL:
        parser.error("PyTorch finds no GPU; try --rehearse" if REHEARSAL else "to rehearse, set CUDA_VISIBLE_DEVICES=")
    if REHEARSAL and os.environ.get("TRITON_INTERPRET") != "1":  # Triton read it when PyTorch imported it
        os.execve(sys.executable, sys.orig_argv, os.environ | {"TRITON_INTERPRET": "1"})
    sized = {None: everything, "speed": speed, "warm": warm}
    parts = {name: partial(part, arguments.head_sizes) for name, part in sized.items()}
    return 0 if (parts | {"conformance": conformance, "ledger": ledger})[arguments.part]() else 1


if __name__ == "__main__":
    sys.exit(main())
