"""Run the stages on the simulated GPU with a small model, and print what happened as JSON.

python -m rigs.gpu_scenarios stages|notebooks SETTINGS_AS_JSON [NOTEBOOK...]
python -m rigs.gpu_scenarios jobs SETTINGS_AS_JSON_BY_CARD_AND_CASE
"""

from rigs import simulated_gpu as gpu  # isort: skip

import contextlib
import json
import os
import sys
from dataclasses import replace
from unittest.mock import patch

import torch
from lm_eval.api.instance import Instance

import shrinklab
from benchmarks.granite import GRANITE
from shrinklab.evaluation import cached_model, scorer
from shrinklab.models import loading
from shrinklab.runtime import device, digests, kit


def counted(card, function, *args, **keywords):
    """Call a function on a card, and return its result with the counters."""
    device.release_memory()
    gpu.insert(card)
    return function(*args, **keywords), dict(gpu.COUNTS)


def job(card, given):
    checkpoint, quantizing = counted(card, shrinklab.quantize, **given)
    evaluation, evaluating = counted(card, shrinklab.evaluate, **given)

    def load_and_ask_twice():
        model = cached_model.load(checkpoint.path)
        for _ in range(2):
            model(torch.arange(8, device=model.device)[None])

    return {
        "quantize": quantizing,
        "evaluate": evaluating,
        "load": counted(card, load_and_ask_twice)[1],
        "bytes": checkpoint.bytes,
        "kl": evaluation.closeness.kl,
        "device": evaluation.device,
    }


def streams(given):
    """Quantize on a card that is too small for the streams, and then on one that is too small for anything."""
    given = given | {"num_calibration_samples": 28, "max_seq_length": 512, "quantization_type": "int4"}
    roomy, with_room = counted(gpu.L4, shrinklab.quantize, **given | {"output_path": "roomy"})
    rows = shrinklab.prepare_quantization(**given).rows
    card = replace(gpu.L4, capacity=with_room["peak"] - sum(map(len, rows)) * 64 * 4)
    with patch("shrinklab.models.footprint.USABLE", 0.5):  # at this size, a batch outweighs the solver
        tight, without_room = counted(card, shrinklab.quantize, **given | {"output_path": "tight"})
    try:
        counted(
            replace(gpu.L4, capacity=500_000),
            shrinklab.quantize,
            **given | {"output_path": "tight", "dampening_frac": 0.2},
        )
    except shrinklab.LabError as error:
        message, held = str(error), gpu.COUNTS["bytes"]
    return {
        "same_weights": roomy.files["model.safetensors"] == tight.files["model.safetensors"],
        "peaks": [with_room["peak"], without_room["peak"]],
        "message": message,
        "held": held,
        "kept": digests.of_folder(tight.path) == tight.files,
    }


def batches(given):
    """Answer and score questions with room for whole batches, and with room for about a third."""
    gpu.insert(gpu.L4)
    folder = shrinklab.download(**given).path
    model = loading.load_model(folder, torch.float32).to(gpu.DEVICE)
    lm, prompts = scorer.SharedPrefixLM(model, loading.load_tokenizer(folder)), ["The sea " * n for n in range(9, 25)]
    asking = {
        lm.generate_until: [Instance("generate_until", {}, (p, {"until": [], "max_gen_toks": 3}), 0) for p in prompts],
        lm.loglikelihood: [Instance("loglikelihood", {}, (p, "is salty"), 0) for p in prompts],
    }
    results = {}
    for ask, requests in asking.items():
        whole, counts = counted(gpu.L4, ask, requests)
        card = replace(gpu.L4, capacity=counts["bytes"] + (counts["peak"] - counts["bytes"]) // 3)
        parts, counts = counted(card, ask, requests)
        results[ask.__name__] = {"whole": whole, "parts": parts, "refusals": counts.get("refusals", 0)}
    return results


def memory_lines():
    from shrinklab.workflows import check_memory, preflight

    settings = shrinklab.Settings.of(profile="workshop", quantization_type="int4")
    work = check_memory.Workload(settings.recipe, settings.calibration, settings.evaluation)
    size, config = preflight.ModelSize(bytes=1), GRANITE | {"model_type": "granite"}
    lines = {}
    for gigabytes in (23, 8, 4):
        gpu.insert(replace(gpu.L4, capacity=gigabytes * 10**9))
        (line,) = preflight.run_all({"Memory": lambda: check_memory.check_memory(size, work, lambda: config)})
        lines[gigabytes] = line.model_dump()
    return lines


def stages(given):
    results = {}
    for case in ("L4 int8 matched", "T4 int4 matched", "L4 fp8 rtn", "T4 int4 gptq"):
        card, scheme, method = case.split()
        changes = {"quantization_type": scheme, "method": method, "workspace": f"{given['workspace']}-{card}"}
        results[case] = job(getattr(gpu, card), given | changes)
    return results | {"streams": streams(given), "batches": batches(given), "memory": memory_lines()}


def jobs(cases):
    """Quantize and evaluate with each case's settings, on the card that its name starts with."""
    results, histc = {}, torch.histc  # transformers counts experts' tokens in integers, as only CUDA's kernel can
    with patch("torch.histc", lambda values, **options: histc(values.float(), **options)):
        for case, given in cases.items():
            with patch("shrinklab.models.footprint.USABLE", 0 if "streams on the host" in case else 0.9):
                results[case] = job(getattr(gpu, case.split()[0]), given)
    return results


def notebooks(given, *numbers):
    """Execute the notebooks' code cells in an IPython shell, and return each one's counters."""
    from IPython.core.interactiveshell import InteractiveShell

    os.environ.update({f"SHRINKLAB_{name.upper()}": str(value) for name, value in given.items()})
    shell, results = InteractiveShell.instance(), {}
    for number in numbers:
        (path,) = kit.NOTEBOOKS.glob(f"{number}_*.ipynb")
        shell.reset()
        device.release_memory()
        gpu.insert(gpu.L4)
        for cell in json.loads(path.read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                shell.run_cell("".join(cell["source"]), store_history=True).raise_error()
        results[number] = dict(gpu.COUNTS)
        if number == "02":
            results["drift"] = shell.user_ns["layer"].drift("matched")
        if number == "09":
            results["trials"] = shell.user_ns["record"].model_dump(mode="json")["trials"]
    return results


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outcome = {"stages": stages, "jobs": jobs, "notebooks": notebooks}[sys.argv[1]](
            json.loads(sys.argv[2]), *sys.argv[3:]
        )
    print(json.dumps(outcome))
