"""The pages that stand alone, and the plots that they share with the site."""

import math
from dataclasses import replace
from itertools import product

import pytest

import adapterctl
from adapterctl.evaluation.scores import Scores
from adapterctl.reports.html import addresses, heat, inspection, intervals
from adapterctl.reports.html import verdict as verdict_page
from adapterctl.reports.html.rendering import public_name
from tests.support.files import WEIGHTS, edit_tensors, rename_tensors
from tests.support.pages import AWKWARD, heat_of, parse, shape_of, text_of
from tests.support.verdicts import NOISE, START, judge, scored


def mixed(text="plain"):
    """A pass, a refusal and an open task, and the same against a release."""
    after = [scored(START + gain + NOISE, excerpts=[text] * 100) for gain in (0, -1, -0.095)]
    before = [scored(START)] * 3
    return judge(before, after, before, name=text, max_drop=0.1)


def test_a_bar_lies_on_the_side_of_the_margin_that_its_verdict_says():
    plots = parse(verdict_page.render(mixed())).findall(".//svg")
    sides = []
    for plot in plots:
        bar, margin = (plot.find(f"line[@class='{name}']") for name in ("bounds", "margin"))
        at = float(margin.get("x1")[:-1])
        sides.append([float(bar.get(end)[:-1]) > at for end in ("x1", "x2")])
    assert sides == [[True, True], [False, False], [False, True]] * 2


def test_better_is_to_the_right_whichever_way_the_metric_runs():
    rising = mixed().tasks[1]
    falling = replace(
        rising,
        higher_is_better=False,
        baseline=-rising.baseline,
        candidate=-rising.candidate,
        threshold=-rising.threshold,
        interval=(-rising.interval[1], -rising.interval[0]),
    )
    one, other = intervals.rows([rising, falling])
    assert (one.zero, one.change, one.bounds) == (other.zero, other.change, other.bounds)
    assert 0 < one.bounds[0] < one.change < one.bounds[1] < 50 < one.zero < 100


@pytest.mark.parametrize("value", [0.9, math.nan, math.inf])
@pytest.mark.parametrize("rule", [{"max_drop": 0}, {"min_gain": 0.1}, {}])
def test_summaries_and_overflows_are_drawn_inside_the_plot_or_not_at_all(value, rule):
    before, after = (Scores(origin="recorded", summaries={"f1": v}) for v in (0.9, value))
    plot = parse(verdict_page.render(judge([before], [after], **rule))).find(".//svg")
    places = [float(e.get(a)[:-1]) for e in plot for a in ("x1", "cx") if e.get(a)]
    assert all(0 < place < 100 for place in places)
    assert (plot.find("circle") is not None) == math.isfinite(value)


def test_names_and_items_stay_text_in_a_verdict():
    page = parse(verdict_page.render(replace(mixed(AWKWARD), suite=AWKWARD)))
    assert shape_of(page) == shape_of(parse(verdict_page.render(mixed())))
    assert [text_of(cell) for cell in page.iterfind(".//td[@dir]")] == [AWKWARD] * 10
    assert "\\u202e\\x00\\ud800" in verdict_page.render(replace(mixed(), suite="\u202e\x00\ud800"))


def test_a_verdict_names_folders_by_their_last_part_and_needs_no_other_file():
    folders = {
        "candidate": "/home/me/runs/step-9",
        "base": "../me/llama in nf4",
        "against": "~/me/a",
    }
    source = verdict_page.render(replace(mixed(), **folders))
    page = parse(source)
    assert source.startswith(verdict_page.START)
    assert "me/" not in source
    assert [text_of(h) for h in page.iter("h3")] == ["Against llama in nf4", "Against a"]
    assert {e.get("href") or e.get("src") for e in page.iter()} == {None, "data:,", "#main"}


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("support:3", "support:3"),
        ("org/model@main in nf4", "org/model@main in nf4"),
        ("hf://org/adapter", "hf://org/adapter"),
        ("C:\\Users\\me\\run 1", "run 1"),
        ("./out/", "out"),
        (f"/cache/models--org--model/snapshots/{'a' * 40}", "org/model"),
    ],
)
def test_a_public_name_says_nothing_of_where_a_folder_lies(label, name):
    assert public_name(label) == name


def test_an_inspection_draws_each_update_alone_and_against_its_weight(matrices, tmp_path):
    updates = matrices.adapter(tmp_path / "adapter", size=0.05)
    source = inspection.render(adapterctl.inspect(tmp_path / "adapter"))
    drawn = {f"{name}.weight": float(size) for name, size in heat_of(parse(source)).items()}
    assert drawn == pytest.approx({name: u.norm().item() for name, u in updates.items()}, rel=5e-3)
    assert str(tmp_path) not in source
    found = replace(adapterctl.inspect(tmp_path / "adapter"), relative_sizes={"h.0.attn": 0.05})
    assert heat_of(parse(inspection.render(found)))["h.0.attn"] == "5.00%"


def test_an_inspection_of_a_broken_adapter_says_why_in_text(adapter):
    rename_tensors(adapter / WEIGHTS, lambda name: name.replace("q_proj", AWKWARD))
    edit_tensors(adapter / WEIGHTS, lambda tensors: next(iter(tensors.values())).fill_(math.nan))
    page = parse(inspection.render(adapterctl.inspect(adapter)))
    assert f"{AWKWARD}.lora_A.weight holds NaN" in text_of(page)
    assert "size unknown" in heat_of(page).values()
    assert not [*page.iter("img"), *page.iter("b")]


def test_experts_share_a_cell_and_each_stack_has_its_own_map():
    found = heat.lay_out(
        {
            "decoder.layers.10.mlp.experts.0.up": 3,
            "decoder.layers.10.mlp.experts.1.up": 4,
            "decoder.layers.2.attn.v": 1,
            "decoder.layers.2.attn.q": None,
            "encoder.block.0.ff": 0,
            "lm_head": 2.5,
        }
    )
    decoder, encoder = found.stacks
    assert list(decoder.rows.items()) == [
        ("attn.q", [(2, "x", "size unknown"), (10, "x", "")]),
        ("attn.v", [(2, 2, "1"), (10, "x", "")]),
        ("mlp.experts.*.up", [(2, "x", ""), (10, 9, "5")]),
    ]
    assert (encoder.name, encoder.rows) == ("encoder.block", {"ff": [(0, 0, "0")]})
    assert (found.others, found.largest) == ({"lm_head": (0, 5, "2.5")}, "5")


def test_names_get_folders_that_any_disk_keeps_apart():
    parts = product(["con", "CON", "com1", "a", "A"], *[["", "a", "A", ".", "_"]] * 2)
    names = set(map("".join, parts))
    folders = [addresses.folder(name).split("/")[1] for name in names]
    assert len({folder.lower().rstrip(".") for folder in folders}) == len(names)
    assert not {folder.partition(".")[0].lower() for folder in folders} & {"con", "com1"}
