import subprocess
import sys

import kit
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from test_quantize import divergence

from shrinklab import download, evaluate, quantize
from shrinklab.errors import LabError, VerdictFailed
from shrinklab.evaluation import integers, scorer, tasks
from shrinklab.models import loading
from shrinklab.records.evaluation import Evaluation
from shrinklab.report import page, plots
from shrinklab.runtime import arithmetic
from shrinklab.storage.workspace import Workspace


@pytest.mark.parametrize("layout", ["llama", "granite", "gemma2"])
def test_closeness_equals_the_plain_computation(settings, tiny, layout):
    settings = settings.replace(model_id=tiny(layout), quantization_type="int4", method="rtn", eval_tasks="none")
    expected = divergence(settings, quantize(settings))
    assert evaluate(settings).closeness.kl == pytest.approx(expected, rel=0.03)  # it skips each row's last token


def test_the_base_is_computed_once(evaluated):
    other = evaluated.replace(quantization_type="fp8", method="rtn")
    quantize(other)
    record = evaluate(other)
    assert record.base_reused and "one BOS" in record.bos
    assert not evaluate(other.replace(eval_limit=5)).base_reused


@pytest.mark.parametrize("part", ["down_proj.weight_scale", "embed_tokens"])
def test_a_damaged_model_fails(evaluated, part):
    kit.damage(Workspace(evaluated.workspace).model(evaluated.output_path), part)
    with pytest.raises(VerdictFailed, match="kl is .* max_kl"):
        evaluate(evaluated).require_pass()


def test_limits_can_be_set(evaluated):
    checks = evaluate(evaluated.replace(max_kl=1e-9)).verdict.checks
    assert [check.setting for check in checks if not check.passed] == ["max_kl"]


def test_old_results_are_not_passed_off_under_new_settings(evaluated, tiny):
    with pytest.raises(LabError, match="made with method matched"):
        evaluate(evaluated.replace(method="rtn"))
    with pytest.raises(LabError, match="made with model_id"):
        evaluate(evaluated.replace(model_id=tiny("qwen2"), output_path="tiny-int8"))
    with pytest.raises(LabError, match="notebook 03_quantize.*tiny-int8"):
        evaluate(evaluated.replace(quantization_type="int4"))


def test_a_lost_chat_template_is_caught(evaluated):
    (Workspace(evaluated.workspace).model(evaluated.output_path) / "chat_template.jinja").unlink()
    with pytest.raises(LabError, match="renders a chat differently"):
        evaluate(evaluated)


@pytest.mark.parametrize("layout", ["llama", "granite", "qwen3", "mistral", "gemma2"])
def test_shared_prefixes_give_lm_evals_own_numbers(tiny, layout):
    model, tokenizer = loading.load_model(tiny(layout)), loading.load_tokenizer(tiny(layout))
    pairs = [
        (q, a) for q in ("Why?", "What is the capital?", "") for a in (" a", " the river", " no, not at all", " a")
    ]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    with arithmetic.fast_linears():
        ours = scorer.SharedPrefixLM(model, tokenizer).loglikelihood(requests)
    theirs = HFLM(model, tokenizer=tokenizer).loglikelihood(requests)
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not arithmetic.VNNI, reason="only a processor with AVX-512 VNNI takes this path")
@pytest.mark.parametrize("layout", ["granite", "qwen2"])
def test_integer_products_give_what_transformers_does(settings, tiny, layout):
    settings = settings.replace(model_id=tiny(layout), method="rtn")
    folder, ids = quantize(settings).path, torch.arange(80).view(2, 40)
    ours, stock, base = integers.load_model(folder), loading.load_model(folder), loading.load_model(tiny(layout))
    swapped = {name: layer for name, layer in ours.named_modules() if isinstance(layer, integers.Int8Linear)}
    assert integers.suits(folder) and len(swapped) == 7 * base.config.num_hidden_layers
    for name, layer in swapped.items():
        x = torch.randn(2, 40, layer.weight.shape[1])
        torch.testing.assert_close(layer(x), stock.get_submodule(name)(x), rtol=1e-4, atol=1e-4)
    # A sum's last bit can tip a later rounding, so whole models agree less closely.
    ours, stock, base = (model(ids).logits for model in (ours, stock, base))
    assert (ours - stock).norm() < 0.5 * (base - stock).norm()
    for other in ("fp8", "int4"):
        assert not integers.suits(quantize(settings.replace(quantization_type=other)).path)


@kit.needs_shared
@pytest.mark.slow
def test_data_dir_serves_the_standard_tasks(evaluated):
    record = evaluate(evaluated.replace(data_dir=kit.SHARED, eval_tasks="arc_easy,gsm8k", eval_limit=2, num_fewshot=0))
    assert [(row.task, row.questions) for row in record.scores] == [("arc_easy", 2)] * 2 + [("gsm8k", 2)] * 2
    with pytest.raises(LabError, match="needs the split 'train'"):
        tasks.load(tasks.TaskSpec("arc_easy", limit=2, num_fewshot=5, data_dir=str(kit.SHARED)))


def test_missing_task_data_names_the_remedy():
    with pytest.raises(LabError, match="<data_dir>/gsm8k/"):
        tasks.load(tasks.TaskSpec("gsm8k", limit=2))


def test_a_models_words_stay_text_in_the_report(evaluated):
    workspace = Workspace(evaluated.workspace)
    record = workspace.require(evaluated.output_path, Evaluation)
    workspace.save(record.replace(answers=[record.answers[0].replace(quantized="<script>alert(1)</script>")]))
    html = page.html(evaluated.output_path, workspace, plots.for_report)
    assert "<script" not in html and "&lt;script" in html and html.count("<img") == 2


@pytest.mark.slow
def test_a_mistyped_task_gets_the_nearest():
    with pytest.raises(LabError, match="Did you mean 'arc_easy'"):
        tasks.load(tasks.TaskSpec("arc_esy", limit=2))


@pytest.mark.slow
@kit.needs_shared
@pytest.mark.parametrize(("task", "limit"), [("arc_easy", 50), ("gsm8k", 4)])
def test_scores_equal_the_lm_eval_commands(tmp_path, task, limit):
    """GSM8K is slow on a CPU. `python -m benchmarks.evaluating` compares 50 of its questions."""
    from benchmarks import evaluating

    folder = download(workspace=tmp_path / "w", model_id=kit.REAL_MODEL).path
    spec = tasks.TaskSpec(task, limit, data_dir=str(kit.SHARED))
    subprocess.run([sys.executable, *evaluating.lm_eval_command(folder, spec, tmp_path, "float32")], check=True)
    assert evaluating.score_with_kit(folder, spec) == evaluating.read_samples(tmp_path)
