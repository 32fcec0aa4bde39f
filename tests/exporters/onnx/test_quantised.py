import numpy as np
import onnx
import pytest

import adapterctl
from adapterctl.exporters.onnx.weights.quantising import logging_left_alone
from tests.support import graphs
from tests.support.graphs import gap


@pytest.mark.parametrize("bits", [8, 4])
def test_it_equals_onnx_runtimes_own_quantising_of_the_float_graph(built, bits, tmp_path, out):
    with logging_left_alone():
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    trained = built.train(tmp_path / "adapter", target_modules=["q_proj", "down_proj", "lm_head"])
    adapterctl.export_onnx(trained.folder, floats := tmp_path / "floats", verify=False)
    theirs = MatMulNBitsQuantizer(onnx.load(floats / "model.onnx"), bits, 32, True, 4)
    theirs.process()
    onnx.save(theirs.model.model, floats / "theirs.onnx")
    result = adapterctl.export_onnx(trained.folder, out, quantize=f"int{bits}")
    found, wanted = graphs.logits(out), graphs.logits(floats, graph="theirs.onnx")
    assert np.array_equal(found, wanted)
    assert gap(found, trained.logits) > 1e-3
    assert result.kept == pytest.approx(1, abs=0.05)
    assert result.adapters[0].strength == pytest.approx(1, abs=0.2)
    assert adapterctl.verify(out).passed


def test_the_figures_show_an_adapter_that_quantising_drowns(built, trained, tmp_path, out):
    faint = built.train(tmp_path / "faint", size=1e-3)
    found = adapterctl.export_onnx(faint.folder, out, quantize="int4")
    clear = adapterctl.export_onnx(trained.folder, tmp_path / "clear", quantize="int8")
    effect = (faint.logits - built.logits(built.load())).norm()
    distance = np.linalg.norm(graphs.logits(out) - faint.logits.numpy()) / effect
    assert found.adapters[0].distance == pytest.approx(distance, rel=0.5)
    assert min(found.error, distance) > 10
    assert "further than the adapter" in found.notes[-1]
    assert max(clear.error, clear.adapters[0].distance) < 0.1


def test_swapped_adapters_stay_in_floats_on_a_quantised_base(built, trained, out):
    adapterctl.export_onnx(trained.folder, out, quantize="int8", swappable=True)
    assert gap(graphs.logits(out, adapter="adapters/support.onnx_adapter"), trained.logits) < 0.05
    assert gap(graphs.logits(out), trained.logits) > 0.2
