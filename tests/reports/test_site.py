import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import adapterctl
from adapterctl.api import stored
from adapterctl.cli.report import command
from adapterctl.errors import InputError
from adapterctl.reports.html import site as site_files
from adapterctl.reports.html import verdict
from tests.support import backends
from tests.support.files import Matrices, contents, run_cli
from tests.support.pages import AWKWARD, heat_of, in_chromium, parse, shape_of, text_of

SHAPES = ((24, 64), (32, 64))
GAINS = (0.1, -0.5, 0.3)


def add(matrices, name, seed, **options):
    """Returns its updates in float64."""
    updates = matrices.adapter(folder := matrices.folder.with_name(f"run-{seed}"), 0.05, 8, seed)
    adapterctl.Registry().add(folder, name, allow_base_mismatch=True, **options)
    return updates


def gate(folder, reference, gain, text):
    task = {"name": text, "kind": "recorded", "metric": "f1", "max_drop": 0.05}
    (suite := folder / "checks.yaml").write_text(json.dumps({"tasks": [task]}))
    for baseline in (True, False):
        scores = [2 + (not baseline) * (gain + (-1) ** n / 100) for n in range(50)]
        rows = [json.dumps({"id": f"{text} {n}", "f1": score}) for n, score in enumerate(scores)]
        (items := folder / "items.jsonl").write_text("\n".join(rows))
        adapterctl.eval_record(reference, text, items=items, baseline=baseline)
    try:
        return adapterctl.gate(reference, suite=suite)
    except adapterctl.GateRefusedError as error:
        return error.result


def populate(folder, text):
    """Three versions of `support` and one of `Support`, with ``text`` wherever it can go."""
    matrices, updates = Matrices(folder / "base", shapes=SHAPES), []
    with pytest.MonkeyPatch.context() as patch, adapterctl.Registry(folder / "home/db") as registry:
        patch.setenv("ADAPTERCTL_AUTHOR", text)
        for number, gain in enumerate(GAINS, 1):
            parents = [f"support:{number - 1}"] * (number > 1)
            tags = {"team": text, "run": str(number)}
            updates.append(add(matrices, "support", number, note=text, tags=tags, parents=parents))
            gate(folder, f"support:{number}", gain, text)
        registry.promote("support:1", "prod", override=text)
        matrices.adapter(folder / "outside", seed=8)
        add(matrices, "Support", 9, parents=["support:3", folder / "outside"])
        result = adapterctl.report(folder / "site")
    return SimpleNamespace(folder=folder / "site", result=result, updates=updates)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return populate(tmp_path_factory.mktemp("awkward"), AWKWARD)


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request, tmp_path, monkeypatch):
    with backends.backend(request.param, tmp_path, monkeypatch) as found:
        adapterctl.Registry().init(found.store if found.is_shared else None)
        yield found


@pytest.fixture
def matrices(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ADAPTERCTL_CACHE", str(tmp_path / "cache"))
    return Matrices(tmp_path / "base", shapes=SHAPES)


def reachable(index):
    """The files that links lead to. Each must exist, so none is on the network."""
    seen, waiting = set(), [Path(index).resolve()]
    while waiting:
        if (path := waiting.pop()) not in seen:
            seen.add(path)
            assert path.is_file()
            elements = parse(path).iter() if path.suffix == ".html" else ()
            links = {e.get("href") or e.get("src") for e in elements} - {None, "#main", "data:,"}
            waiting += [(path.parent / link).resolve() for link in links]
    return seen


def test_every_page_is_linked_and_every_link_stays_inside(site):
    pages = {path.resolve() for path in site.folder.rglob("*.html")}
    assert {path for path in reachable(site.result.index) if path.suffix == ".html"} == pages
    assert (site.result.adapters, site.result.versions, site.result.pages) == (2, 4, len(pages))
    assert len({str(path).lower() for path in pages}) == 1 + 2 + 4
    assert "url(" not in (site.folder / "style.css").read_text()


def test_a_version_shows_its_verdict_its_update_and_its_lineage(site):
    page = parse(site.folder / "adapters/support/2.html")
    drawn = {f"{name}.weight": float(size) for name, size in heat_of(page).items()}
    assert drawn == pytest.approx({k: u.norm().item() for k, u in site.updates[1].items()}, 5e-3)
    assert "changed by -0.5000, and needs >= -0.05" in text_of(page)
    assert page.find(".//svg[@class='interval refuse']") is not None
    nodes = page.findall(".//svg[@class='lineage']/a")
    assert [node.findtext("text") for node in nodes] == [
        *("support:1", "support:2", "support:3", "Support:1")
    ]
    child = parse(site.folder / "adapters/support" / nodes[-1].get("href"))
    assert "not in this registry" in child.findtext(".//a[@class='absent']/title")


def test_scores_are_charted_in_the_order_of_versions_against_the_base(site):
    chart = parse(site.folder / "adapters/support/index.html").find(".//figure")
    dots = [(float(dot.get("cy")[:-1]), dot.get("class")) for dot in chart.iter("circle")]
    assert dots == [(25, "pass"), (100, "refuse"), (0, "pass")]
    assert chart.find(".//path[@class='baseline']").get("d").count(" 37.5h") == 3


def test_users_text_changes_no_markup(site, tmp_path):
    plain = populate(tmp_path, "plain").folder
    for path in plain.rglob("*.html"):
        awkward = parse(site.folder / path.relative_to(plain))
        assert shape_of(awkward) == shape_of(parse(path))
        assert AWKWARD in text_of(awkward)


def test_no_path_or_address_reaches_the_site(backend, matrices, tmp_path, out):
    secrets = ["postgresql://me:hunter2@db/registry", "hf_" + "s" * 34, str(tmp_path / "logs/1")]
    note = " and ".join([*secrets, backend.db, backend.store.partition("?")[0]])
    add(matrices, "a", 1, note=note, tags={"log": secrets[2]})
    gate(tmp_path, "a", -1, "task")
    stored.record_export([stored.Reference("a")], "merge", "/merged", {})
    stored.record_export([stored.Reference("a")], "push", "hf://org/a@1", {})
    adapterctl.report(out)
    everything = "".join(path.read_text() for path in out.rglob("*") if path.is_file())
    for secret in ("hunter2", secrets[1], tmp_path.name, "/merged", backend.db, "127.0.0.1", "s3:"):
        assert secret not in everything
    assert "hf://org/a@1" in everything


def test_heat_maps_need_no_weights(backend, matrices, out):
    add(matrices, "a", 1)
    backend.lose(adapterctl.Registry().show("a").files[-1].sha256)
    adapterctl.report(out)
    assert len(heat_of(parse(out / "adapters/a/1.html"))) == 2


def test_long_lists_are_split_into_pages(matrices, out, monkeypatch):
    monkeypatch.setattr(site_files, "PER_PAGE", 2)
    for seed, name in enumerate("aaaaaabcd"):
        add(matrices, name, seed)
    adapterctl.Registry().rm("a:3")
    result = adapterctl.report(out)

    def listed(page):
        return [link.text for link in parse(out / page).iterfind(".//a[@class='name']")]

    assert [listed(page) for page in ("index.html", "page-2.html")] == [["a", "b"], ["c", "d"]]
    own = [listed(f"adapters/a/{page}.html") for page in ("index", "page-2", "page-3")]
    assert own == [["v6", "v5"], ["v4", "v2"], ["v1"]]
    assert parse(out / "adapters/a/4.html").find(".//a[@rel='prev']").get("href") == "2.html"
    assert sum(path.suffix == ".html" for path in reachable(result.index)) == result.pages == 16


def test_a_verdict_whose_figures_cannot_be_read_is_still_listed(matrices, tmp_path, out):
    add(matrices, "a", 1)
    gate(tmp_path, "a", 0.1, "task")
    backends.Backend(str(tmp_path / "home/registry.db"), "").execute(
        "UPDATE verdicts SET report = '{}'"
    )
    adapterctl.report(out)
    assert "pass Suite checks" in text_of(parse(out / "adapters/a/1.html"))


def test_force_replaces_a_site_whole_or_not_at_all(matrices, tmp_path, out, monkeypatch):
    assert "0 versions of 0 adapters" in CliRunner().invoke(command, ["-o", out]).output
    assert "The registry is empty" in text_of(parse(out / "index.html"))
    before = contents(out)
    add(matrices, "a", 1)
    with pytest.raises(InputError, match="--force"):
        adapterctl.report(out)
    with pytest.raises(InputError, match="holds the input"):
        adapterctl.report(tmp_path / "home", force=True)
    with pytest.raises(ZeroDivisionError):
        adapterctl.report(out, force=True, progress=lambda done, total: 1 / 0)
    assert contents(out) == before
    done = run_cli("report", "-o", out, "--force", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.stdout)["versions"] == 1
    assert " torch\n" not in done.stderr
    assert adapterctl.verify(out).passed


def test_search_works_from_disk_and_shows_what_it_finds_as_text(site):
    page = in_chromium((site.folder / "adapters/support/1.html").as_uri() + "?q=ONERROR+run%3D2")
    (hit,) = page.findall(".//div[@id='hits']//li")
    assert hit[0].get("href") == (site.folder / "adapters/support/2.html").as_uri()
    assert AWKWARD in text_of(hit)
    assert (page.findtext(".//title"), page.find(".//img")) == ("support:1 · adapterctl", None)
    assert "hidden" in page.find(".//div[@id='page']").attrib


PROBE = """<body><pre></pre><script>
const pause = () => new Promise((done) => setTimeout(done, 200));
(async () => {
  const found = { looks: [], hits: {} };
  for (const src of PAGES) {
    const frame = Object.assign(document.createElement("iframe"), { src, width: 360 });
    await new Promise((onload) => document.body.append(Object.assign(frame, { onload })));
    const { body, documentElement: top } = frame.contentDocument;
    found.looks.push([getComputedStyle(body).backgroundColor, top.scrollWidth <= top.clientWidth]);
  }
  const page = frames[0].document;
  page.body.dispatchEvent(new KeyboardEvent("keydown", { key: "/", bubbles: true }));
  for (const query of QUERIES) {
    page.activeElement.value = query;
    page.activeElement.dispatchEvent(new Event("input"));
    page.activeElement.dispatchEvent(new Event("change"));
    await pause();
    found.hits[query] = [...page.querySelectorAll("#hits li a")].map((a) => a.text);
  }
  found.address = page.location.search;
  document.querySelector("pre").textContent = JSON.stringify(found);
})();
</script>"""


@pytest.mark.parametrize(("scheme", "colour"), [(0, "rgb(14, 17, 22)"), (1, "rgb(246, 247, 249)")])
def test_pages_fit_a_phone_in_either_theme_and_search_by_keyboard(site, tmp_path, scheme, colour):
    with adapterctl.Registry(site.folder.with_name("home") / "db") as registry:
        digest = registry.show("support:3").digest
        (tmp_path / "gate.html").write_text(
            verdict.render(gate(tmp_path, "support:2", -0.5, AWKWARD))
        )
    names = ("index.html", "adapters/support/index.html", "adapters/support/2.html")
    pages = [path.as_uri() for path in (*(site.folder / n for n in names), tmp_path / "gate.html")]
    hits = {
        "support@prod": ["support:1"],
        "support:2": ["support:2"],
        "from:support:3": ["Support:1"],
        "refuse": ["support:2"],
        digest[:8]: ["support:3"],
        "nothing": [],
    }
    script = PROBE.replace("PAGES", json.dumps(pages)).replace("QUERIES", json.dumps(list(hits)))
    (probe := tmp_path / "probe.html").write_text(script)
    flags = ("--allow-file-access-from-files", f"--blink-settings=preferredColorScheme={scheme}")
    found = json.loads(in_chromium(probe.as_uri(), *flags).findtext(".//pre"))
    assert found == {"looks": [[colour, True]] * 4, "hits": hits, "address": "?q=nothing"}


def test_gate_and_inspect_write_a_page_over_nothing_but_a_page(matrices, tmp_path):
    add(matrices, "a", 1)
    gate(tmp_path, "a", -1, "task")
    with pytest.raises(adapterctl.GateRefusedError):
        adapterctl.gate("a", suite=tmp_path / "checks.yaml", html=(page := tmp_path / "a.html"))
    assert "a:1 is refused" in text_of(parse(page))
    adapterctl.inspect("a", html=page)
    assert len(heat_of(parse(page))) == 2
    with pytest.raises(InputError, match="not an earlier report"):
        adapterctl.inspect("a", html=tmp_path / "checks.yaml")
