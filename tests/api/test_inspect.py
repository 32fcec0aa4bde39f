import pytest

import adapterctl
from tests.support.files import Matrices, layer, tensors_of


def test_it_reports_what_peft_was_given(llama, tmp_path):
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 13}}
    folder = llama.train(tmp_path / "adapter", use_rslora=True, **patterns).folder
    found = adapterctl.inspect(folder)
    assert (found.kind, found.ranks, found.alphas) == ("rsLoRA", [2, 4], [6, 13])
    assert found.targets == sorted(llama.family.targets)
    assert found.parameters == sum(tensor.numel() for tensor in tensors_of(folder).values())
    assert (found.mergeable, found.problems) == (True, [])


def test_sizes_are_the_norms_of_the_dense_updates(matrices, tmp_path):
    updates = matrices.adapter(tmp_path / "adapter")
    found = adapterctl.inspect(tmp_path / "adapter", base=matrices.folder)
    assert len(found.modules) == len(updates)
    for module in found.modules:
        update, weight = (t[f"{module.name}.weight"].double() for t in (updates, matrices.weights))
        assert module.norm == pytest.approx(float(update.norm()))
        relative = float(update.norm() / weight.norm())
        assert found.relative_sizes[module.name] == pytest.approx(relative, rel=1e-4)


def test_modules_are_listed_by_depth(tmp_path):
    Matrices(tmp_path / "base", shapes=[(8, 8)] * 12).adapter(tmp_path / "adapter")
    found = adapterctl.inspect(tmp_path / "adapter").modules
    assert [module.name for module in found] == [layer(index) for index in range(12)]


def test_a_base_that_does_not_fit_is_a_problem(adapter, llama):
    found = adapterctl.inspect(adapter, base=llama.folder)
    assert not found.mergeable
    assert found.problems[0].startswith(f"{layer()}.weight has the shape")
