"""The merged values, against float64 arithmetic."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.steps import Term
from adapterctl.merging.tiles import walk
from tests.support.files import (
    WEIGHTS,
    Matrices,
    assert_unmerges,
    contents,
    edit_tensors,
    tensors_of,
)

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]


def neighbours(exact, dtype):
    """The values of ``dtype`` on either side. torch's own cast from float64 rounds twice."""
    info = torch.finfo(dtype)
    step = info.eps * 2.0 ** torch.floor(torch.log2(exact.abs().clamp(min=info.tiny)))
    return torch.floor(exact / step) * step, torch.ceil(exact / step) * step, step


def rounded_once(exact, dtype):
    step = neighbours(exact, dtype)[2]
    return torch.round(exact / step) * step


def flat(tensors, names):
    return torch.cat([tensors[name].double().flatten() for name in names])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("size", "share"), [(0.004, 0.9999), (0.01, 0.9999), (0.2, 0.999)])
def test_nearest_is_the_float64_result_rounded_once(dtype, size, share, tmp_path, out):
    base = Matrices(tmp_path / "base", dtype, shapes=((1200, 1000), (129, 520)))
    updates = base.adapter(tmp_path / "adapter", size, rank=16)
    adapterctl.merge(tmp_path / "adapter", out, rounding="nearest")
    found = flat(tensors_of(out), updates)
    exact = flat(base.weights, updates) + flat(updates, updates)
    assert (found == rounded_once(exact, dtype)).double().mean() >= share
    cancellation = 1e-6 * size * base.scale
    assert ((found - exact).abs() <= neighbours(exact, dtype)[2] + cancellation).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rounding", ["nearest", "unbiased"])
def test_kept_and_error_are_what_their_definitions_give(dtype, rounding, tmp_path, out):
    base = Matrices(tmp_path / "base", dtype)
    updates = base.adapter(tmp_path / "adapter", 0.001)
    result = adapterctl.merge(tmp_path / "adapter", out, rounding=rounding)
    moved = flat(tensors_of(out), updates) - flat(base.weights, updates)
    update = flat(updates, updates)
    assert result.kept == pytest.approx(float(moved @ update / (update @ update)), rel=1e-4)
    assert result.error == pytest.approx(float((moved - update).norm() / update.norm()), rel=1e-2)
    assert [tensor.error for tensor in result.worst] == sorted(
        (tensor.error for tensor in result.worst), reverse=True
    )
    assert {tensor.name for tensor in result.worst} == set(updates)


@pytest.mark.parametrize(
    ("dtype", "scale", "size"),
    [
        (torch.bfloat16, 0.02, 2e-4),
        (torch.float16, 0.02, 3e-5),
        (torch.float16, 2e-5, 3e-4),  # Subnormal weights.
        (torch.float32, 0.02, 3e-9),
    ],
)
def test_unbiased_rounding_keeps_what_nearest_loses(dtype, scale, size, tmp_path, out):
    base = Matrices(tmp_path / "base", dtype, scale=scale)
    updates = base.adapter(tmp_path / "adapter", size)
    nearest = adapterctl.merge(tmp_path / "adapter", tmp_path / "nearest", rounding="nearest")
    result = adapterctl.merge(tmp_path / "adapter", out)
    assert nearest.kept < 0.5
    assert result.rounding == "unbiased"
    assert result.kept_by_nearest == pytest.approx(nearest.kept, abs=0.05)
    assert result.kept == pytest.approx(1, abs=0.03)
    found = flat(tensors_of(out), updates)
    exact = flat(base.weights, updates) + flat(updates, updates)
    below, above, _ = neighbours(exact, dtype)
    assert ((found == below) | (found == above)).double().mean() > 0.9999
    assert_unmerges(out, base.folder)


def test_the_dither_shows_no_pattern_along_rows_or_columns(tmp_path, out):
    base = Matrices(tmp_path / "base", shapes=((1024, 1024),))
    ((name, update),) = base.adapter(tmp_path / "adapter", 0.004).items()
    adapterctl.merge(tmp_path / "adapter", out, rounding="unbiased")
    error = tensors_of(out)[name].double() - base.weights[name].double() - update
    # Independent errors have a largest singular value near twice the root of the side.
    assert torch.linalg.matrix_norm(error / error.std(), 2) < 1.15 * 2 * 1024**0.5


def test_auto_rounds_to_nearest_when_that_keeps_enough(adapter, tmp_path, out):
    result = adapterctl.merge(adapter, out)
    adapterctl.merge(adapter, tmp_path / "nearest", rounding="nearest")
    assert result.rounding == "nearest"
    assert contents(out) == contents(tmp_path / "nearest")


def test_auto_starts_again_when_its_sample_misled(matrices, tmp_path, out):
    def leave_the_middle_rows_alone(tensors):
        for up in (tensor for name, tensor in tensors.items() if "lora_B" in name):
            up[len(up) // 2 - 8 : len(up) // 2 + 8] = 0

    matrices.adapter(adapter := tmp_path / "adapter", 2e-4)
    edit_tensors(adapter / WEIGHTS, leave_the_middle_rows_alone)
    assert adapterctl.merge(adapter, out, dry_run=True).rounding == "nearest"
    result = adapterctl.merge(adapter, out)
    assert result.kept_by_nearest < 0.5
    assert (result.rounding, result.kept) == ("unbiased", pytest.approx(1, abs=0.03))
    adapterctl.merge(adapter, tmp_path / "asked", rounding="unbiased")
    assert contents(out) == contents(tmp_path / "asked")


def test_an_error_above_one_suggests_a_wider_type(matrices, tmp_path, out):
    matrices.adapter(tmp_path / "adapter", 2e-4)
    result = adapterctl.merge(tmp_path / "adapter", out)
    assert result.error > 1
    assert any("--dtype" in note for note in result.notes)


def test_a_merge_that_rounding_erases_is_refused(matrices, tmp_path, out):
    matrices.adapter(tmp_path / "adapter", 1e-12)
    with pytest.raises(adapterctl.RefusedError, match="changed no weight"):
        adapterctl.merge(tmp_path / "adapter", out, rounding="nearest")
    assert not out.exists()


def test_weighted_adapters_are_summed_before_the_one_rounding(matrices, tmp_path, out):
    first = matrices.adapter(tmp_path / "first", rank=8, seed=1)
    second = matrices.adapter(tmp_path / "second", rank=3, seed=2)
    adapterctl.merge([tmp_path / "first", tmp_path / "second"], out, weights=[0.7, -1.5])
    exact = flat(matrices.weights, first) + 0.7 * flat(first, first) - 1.5 * flat(second, first)
    agree = flat(tensors_of(out), first) == rounded_once(exact, torch.bfloat16)
    assert agree.double().mean() >= 0.9999
    assert_unmerges(out, matrices.folder)


def test_the_product_is_one_chain_through_the_terms_and_ranks():
    """Small integers times powers of two have exact products, so each step rounds only its sum."""
    random = np.random.default_rng(0)

    def draw(*shape):
        return np.ldexp(random.integers(-99, 99, shape), random.integers(-9, 9, shape)).astype("f4")

    terms = [
        Term(draw(9, 300), draw(300, 150), 1),
        Term(draw(5, 7), draw(7, 70), 1, row=2, column=40),
        Term(draw(6, 260), draw(260, 150), 1, row=3),
    ]
    wanted = np.zeros((9, 150), np.float32)
    for term in terms:
        for up, down in zip(term.up.T, term.down, strict=True):
            wanted[term.row :, term.column :][: len(up), : len(down)] += np.outer(up, down)
    found = [tile.product[: tile.rows, :150].copy() for tile in walk(terms, range(1, 8), 150)]
    assert np.array_equal(np.vstack(found), wanted[1:8])


def test_a_rank_past_the_limit_is_refused(tmp_path, out):
    base = Matrices(tmp_path / "base", shapes=[(4, 4)])
    for seed in (1, 2):
        base.adapter(tmp_path / str(seed), rank=8193, seed=seed)
    with pytest.raises(adapterctl.InputError, match="rank 16,386 in all; the limit is 16,384"):
        adapterctl.merge([tmp_path / "1", tmp_path / "2"], out)


def test_a_merge_never_holds_a_whole_tensor(tmp_path, out, monkeypatch):
    base = Matrices(tmp_path / "base", torch.float32, shapes=[(2048, 2048)])
    base.adapter(tmp_path / "adapter", rank=1)
    adapterctl.merge(tmp_path / "adapter", tmp_path / "warm")
    for name, small in (
        ("merging.tiles.TILE_ELEMENTS", 1 << 15),
        ("outputs.disk._BUFFER_BYTES", 1 << 17),
        ("outputs.disk._HUGE_PAGE", 4096),
    ):
        monkeypatch.setattr(f"adapterctl.{name}", small)
    tracemalloc.start()
    try:
        adapterctl.merge(tmp_path / "adapter", out, threads=1)
        assert tracemalloc.get_traced_memory()[1] < 2048 * 2048 * 4 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rounding", ["nearest", "unbiased"])
def test_no_byte_depends_on_the_thread_count(rounding, tmp_path):
    base = Matrices(tmp_path / "base", shapes=[(40 + 7 * n, 100) for n in range(30)])
    base.adapter(tmp_path / "adapter")
    for threads in (1, 5):
        folder = tmp_path / str(threads)
        adapterctl.merge(tmp_path / "adapter", folder, rounding=rounding, threads=threads)
    assert contents(tmp_path / "1") == contents(tmp_path / "5")


@given(
    rows=st.integers(1, 70),
    columns=st.integers(1, 300),
    rank=st.integers(1, 40),
    dtype=st.sampled_from(FLOATS),
    size=st.sampled_from([0.05, 1, 30]),
    rounding=st.sampled_from(["nearest", "unbiased"]),
)
def test_any_shape_merges_and_unmerges(
    rows, columns, rank, dtype, size, rounding, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("shape")
    base = Matrices(folder / "base", dtype, shapes=[(rows, columns), (8, 8)])
    updates = base.adapter(folder / "adapter", size, rank)
    adapterctl.merge(folder / "adapter", folder / "out", rounding=rounding)
    exact = flat(base.weights, updates) + flat(updates, updates)
    slack = neighbours(exact, dtype)[2] + 1e-5 * size * base.scale
    assert ((flat(tensors_of(folder / "out"), updates) - exact).abs() <= slack).all()
    assert_unmerges(folder / "out", base.folder)


CODES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@pytest.mark.parametrize("source", CODES)
@pytest.mark.parametrize("target", CODES)
def test_conversion_equals_torch_on_every_16_bit_code_and_every_tie(source, target):
    codes = np.arange(1 << 16, dtype=np.uint16)
    if source == "F32":
        tails = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
        codes = (codes.astype(np.uint32)[:, None] << 16 | tails).ravel()
    values = torch.from_numpy(codes.view(np.uint8)).view(CODES[source])
    wanted = values.to(CODES[target])
    found = torch.empty_like(wanted)
    convert = kernel("weights.convert", source, target)
    overflowed = convert(codes, found.view(torch.uint8).numpy(), len(codes))
    assert torch.equal(found.isnan(), wanted.isnan())
    assert torch.equal(*(t[~wanted.isnan()].view(torch.uint8) for t in (found, wanted)))
    assert overflowed == (wanted.isinf() & values.isfinite()).sum()
