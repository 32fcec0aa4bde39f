"""Our encoder and decoder, against bitsandbytes'."""

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes import functional
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import adapterctl
from adapterctl.checkpoints import bitsandbytes as layout
from adapterctl.checkpoints.checkpoint import open_checkpoint
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.merging.kernels import levels
from adapterctl.merging.quantised import decoding, encoding

NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


@pytest.fixture(autouse=True)
def _no_compiler():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes compiles for each odd shape.
        yield


@st.composite
def matrices(draw):
    rows, columns = draw(st.integers(2, 90)), draw(st.integers(1, 400))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = 0.02 * torch.randn(rows * columns, generator=generator)
    zeros = draw(st.integers(0, len(values) - 1))
    values[zeros : zeros + draw(st.sampled_from([0, 70, 300]))] = 0
    values[draw(st.integers(0, len(values) - 1))] = draw(st.sampled_from([0.1, -40.0, 3000.0]))
    return values.view(rows, columns).to(draw(st.sampled_from(list(NAMES))))


formats = st.builds(
    layout.Scheme,
    st.sampled_from(["nf4", "fp4"]),
    st.sampled_from(layout.BLOCK_SIZES),
    st.booleans(),
)


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def ours(tensor):
    return Tensor(NAMES[tensor.dtype], tuple(tensor.shape), raw(tensor))


def quantize(weight, scheme, storage=torch.uint8):
    return functional.quantize_4bit(
        weight,
        blocksize=scheme.block_size,
        compress_statistics=scheme.double,
        quant_type=scheme.kind,
        quant_storage=storage,
    )


def stored(folder, codes, state):
    parts = {f"m.weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    save_file({"m.weight": codes} | parts, folder / "model.safetensors")
    return layout.packed_weights(open_checkpoint(folder))["m"]


def test_the_levels_are_bitsandbytes_own():
    assert levels.nested().tobytes() == raw(functional.create_dynamic_map()).tobytes()
    for kind, table in levels.FOUR_BIT.items():
        assert table.tobytes() == raw(functional.get_4bit_type(kind, "cpu")).tobytes()


@given(
    weight=matrices(),
    scheme=formats,
    storage=st.sampled_from([torch.uint8, *NAMES]),
    row=st.integers(0, 1),
)
def test_decoding_is_bit_for_bit(weight, scheme, storage, row, tmp_path):
    codes, state = quantize(weight, scheme, storage)
    packed = stored(tmp_path, codes, state)
    found = decoding.decoded(lambda: packed, packed.shape, packed.dtype).rows(row, len(weight))
    # Its own kernel takes no padding.
    unpadded = codes.view(torch.uint8).view(-1)[: (weight.numel() + 1) // 2].view(-1, 1)
    wanted = functional.dequantize_4bit(unpadded, state).reshape(weight.shape)[row:]
    assert (found.values() == wanted.float().numpy()).all()
    if scheme.kind == "nf4":  # Its kernels disagree on the sign of FP4's zero, by processor.
        assert found.bytes().tobytes() == raw(wanted).tobytes()


@given(weight=matrices(), scheme=formats)
def test_nearest_codes_and_scales_are_the_same(weight, scheme):
    codes, state = quantize(weight, scheme)
    packed = encoding.quantise("m", ours(weight), scheme)
    differing = (packed.parts["weight"].bytes() != raw(codes)).sum()
    assert differing <= 1  # It divides in a last partial block, so a tie there may fall otherwise.
    scales = state.absmax
    if scheme.double:
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    # The offset is a float32 mean, whose last bit depends on the order of the sum.
    slack = 1e-6 * float(scales.max()) if scheme.double else 1e-37
    assert decoding.scales_of(packed) == pytest.approx(scales.numpy(), abs=slack, rel=0)


@given(weight=matrices())
def test_int8_is_the_same_both_ways(weight):
    theirs = bnb.nn.Int8Params(weight.clone(), requires_grad=False, has_fp16_weights=False).to(
        "cpu"
    )
    packed = encoding.quantise("m", ours(weight), layout.Scheme("int8"))
    assert packed.parts["weight"].bytes().tobytes() == raw(theirs.data).tobytes()
    wanted = functional.int8_vectorwise_dequant(theirs.data, theirs.SCB).to(weight.dtype)
    found = decoding.decoded(lambda: packed, packed.shape, packed.dtype)
    assert found.bytes().tobytes() == raw(wanted).tobytes()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: setattr(state, "absmax", state.absmax[:-1]),
        lambda state: setattr(state, "absmax", state.absmax.view(2, -1).bfloat16()),
        lambda state: setattr(state, "shape", (800, 64)),
        lambda state: setattr(state, "blocksize", 0),
    ],
    ids=["short", "repacked", "shape", "block"],
)
def test_parts_that_do_not_fit_are_refused(spoil, tmp_path):
    codes, state = quantize(torch.randn(8, 64), layout.Scheme(double=False))
    spoil(state)
    with pytest.raises(adapterctl.InputError, match="damaged bitsandbytes"):
        stored(tmp_path, codes, state)
