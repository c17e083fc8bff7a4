"""A workload's cost on torch, against the time that the same ops take inside the running model.

    pip install transformers
    python benchmarks/gpu_workload.py

Each model runs with random weights in bf16. One step is traced, the trace becomes a workload, and
kernwatch measures it on the same card. Exits with 1 if a ratio is off by over 15%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from kernwatch.formats.problem_lists import read_problem_list

LLAMA3_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
}
MIXTRAL_4_LAYERS = LLAMA3_8B | {"num_hidden_layers": 4, "vocab_size": 32000}
TOLERANCE = 0.15


def language_model(config: transformers.PretrainedConfig, batch: int, seq: int, decode: bool):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens = torch.randint(config.vocab_size, (batch, seq))
    run = torch.no_grad()(lambda ids, **more: model(ids, logits_to_keep=1, **more))
    if not decode:
        return lambda: run(tokens)
    cache = run(tokens).past_key_values

    def step() -> None:
        run(tokens[:, :1], past_key_values=cache)
        cache.crop(-1)

    return step


def resnet(batch: int) -> Callable[[], None]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model = model.to(torch.bfloat16, memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16)
    images, labels = images.to(memory_format=torch.channels_last), torch.randint(1000, (batch,))
    return lambda: model(images, labels=labels).loss.backward()


MODELS = {
    "llama3-8b-prefill": lambda: language_model(
        transformers.LlamaConfig(**LLAMA3_8B), 1, 2048, False
    ),
    "llama3-8b-decode": lambda: language_model(
        transformers.LlamaConfig(**LLAMA3_8B), 8, 2048, True
    ),
    "mixtral-4-layers-prefill": lambda: language_model(
        transformers.MixtralConfig(**MIXTRAL_4_LAYERS), 1, 1024, False
    ),
    "resnet50-train": lambda: resnet(64),
}


def trace(name: str, path: Path, device: str) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        step = MODELS[name]()
    for _ in range(10):
        step()
    torch.get_device_module(device).synchronize()
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
        torch.get_device_module(device).synchronize()
    profile.export_chrome_trace(str(path))


def kernwatch(*arguments: object) -> str:
    command = [sys.executable, "-m", "kernwatch", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def report(name: str, path: Path, store: tuple[str, Path]) -> bool:
    listed, as_json = read_problem_list(path), ("--format", "json", *store)
    (cost,) = json.loads(kernwatch("workload", "cost", name, *as_json))
    results = json.loads(kernwatch("results", "--workload", name, *as_json))
    times = {r["problem"]: r["time_us"] or 0 for r in results if r["variant"] == "default"}
    calls = Counter()
    for row in listed.rows:
        calls[row.problem] += row.calls
    in_model = sum(listed.device_us.values()) or float("nan")
    ratio = cost["time_us"] / in_model
    print(
        f"{name} on {cost['device']}: {cost['time_us'] / 1e3:.2f} ms, in "
        f"{cost['calls_measured']} of {cost['calls']} calls, "
        f"against {in_model / 1e3:.2f} ms in the model: {ratio:.3f}. "
        f"These ops are {listed.device_share or 0:.0%} of its device time."
    )
    apart = {p: count * times[p.id] - listed.device_us.get(p, 0) for p, count in calls.items()}
    for problem in sorted(apart, key=lambda own: -abs(apart[own]))[:5]:
        each = listed.device_us.get(problem, 0) / calls[problem]
        print(f"  {calls[problem]} × {problem.id}: {times[problem.id]:.1f} µs, against {each:.1f}")
    return abs(ratio - 1) <= TOLERANCE and cost["calls_measured"] == cost["calls"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="By default all.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--keep", type=Path, help="A folder that keeps the traces and the store.")
    options = parser.parse_args()
    names = options.model or list(MODELS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        store, paths = ("--db", folder / "store.duckdb"), [folder / f"{n}.json" for n in names]
        for name, path in zip(names, paths, strict=True):
            trace(name, path, options.device)
            torch.cuda.empty_cache()
            kernwatch("workload", "add", name, path, *store)
        labels = "--project", "torch", "--commit", "abcdef1"
        kernwatch("collect", "--workload", ",".join(names), "--backend", "torch", *labels, *store)
        within = [report(name, path, store) for name, path in zip(names, paths, strict=True)]
    sys.exit(not all(within))


if __name__ == "__main__":
    main()
