"""A new scheme or model family is one row, as docs/development.md says."""

import re

import gguf
import kit
import pytest
from test_quantize import divergence

import shrinklab
from shrinklab.config import schemes
from shrinklab.models import families

PAGE = (kit.ROOT / "docs" / "development.md").read_text()


def row_in_the_docs(kind, module):
    return eval(re.search(rf"```python\n({kind}\(.*?\))\n```", PAGE, re.S)[1], vars(module))


def test_a_new_scheme_is_predicted_quantized_judged_stored_and_exported(settings, s3, monkeypatch, tmp_path):
    row = row_in_the_docs("Scheme", schemes)
    monkeypatch.setitem(schemes.SCHEMES, row.name, row)
    settings = settings.replace(quantization_type=row.name.upper(), eval_tasks="none")
    record = shrinklab.quantize(settings)
    assert (record.output_path, record.plan.method) == (f"{settings.model.base_name}-{row.name}", "matched")
    assert record.bytes == pytest.approx(shrinklab.download(settings).predicted_bytes[row.name], rel=0.005)
    assert shrinklab.evaluate(settings).verdict.limits == row.limits and shrinklab.upload(settings).verdict.passed
    shrinklab.export(tmp_path / "m.gguf", settings)
    assert "Q8_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}


def test_a_new_family_gets_the_matched_method(settings, tiny, monkeypatch):
    row = row_in_the_docs("Family", families)
    settings = settings.replace(model_id=tiny(row.model_type), quantization_type="int4")
    stock = shrinklab.quantize(settings, output_path="stock")
    monkeypatch.setitem(families.FAMILIES, row.model_type, row)
    ours = shrinklab.quantize(settings)
    assert (stock.plan.method, ours.plan.method) == ("gptq", "matched")
    assert divergence(settings, ours) < divergence(settings, stock)


@pytest.mark.parametrize("name", schemes.SCHEMES)
def test_each_schemes_row_agrees_with_its_preset(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    row = schemes.SCHEMES[name]
    preset = preset_name_to_scheme(row.preset, ["Linear"])
    assert (preset.weights.type, preset.weights.num_bits, preset.weights.strategy) == (
        row.number_type,
        row.bits,
        row.strategy,
    )
    assert getattr(preset.input_activations, "num_bits", None) == row.activation_bits
