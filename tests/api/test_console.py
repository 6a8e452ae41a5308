"""The console, in Chromium."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from support import COMMAND, MIB, eventually, need, python, run_python, unavailable

import tensorlib as tl

playwright = need("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

GRID = np.arange(12.0).reshape(3, 4)
MARKUP = "<img src=x onerror=alert(1)>&amp; '\"$(exit 1)`false` #?%41\\"
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


# For this module only: Playwright keeps an event loop running, which asyncio.run would refuse.
@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        unavailable("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET.split())


@pytest.fixture
def page(browser):
    """A tab that must meet no script error and no refusal by the content security policy."""
    context = browser.new_context(viewport={"width": 1400, "height": 1000})
    page, faults = context.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda said: said.type == "error" and faults.append(said.text))
    yield page
    context.close()
    assert [fault for fault in faults if "Failed to load resource" not in str(fault)] == []


def visit(page, service, **place):
    page.goto(f"{service.url}/#{urlencode({'token': service.token} | place)}")
    expect(page.locator("#status")).to_have_text("Live")


def names(page):
    return page.locator("#rows .name")


def fact(page, where, label):
    return page.locator(f"#{where} dt:text-is('{label}') + dd")


def show_slice(page, text):
    page.get_by_label("Slice").fill(text)
    page.get_by_label("Slice").press("Enter")


def pixel(page, x, y):
    read = "(c, [x, y]) => [...c.getContext('2d').getImageData(x, y, 1, 1).data]"
    return page.locator("#picture canvas").evaluate(read, [x, y])


def test_signing_in_by_token_and_out(page, store, shared_service):
    store.put("secret", GRID)
    page.goto(shared_service.url)
    for wrong in ("wrong", "wröng ☃"):
        page.get_by_label("Token", exact=True).fill(wrong)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#sign-in-error:visible")).to_contain_text("does not accept")
    assert "secret" not in page.content()
    page.get_by_label("Token", exact=True).fill(shared_service.token)
    page.get_by_role("button", name="Sign in").click()
    expect(names(page)).to_have_text(["secret"])
    page.reload()
    expect(names(page)).to_have_text(["secret"])
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token", exact=True)).to_be_visible()
    assert "secret" not in page.content() and page.evaluate("sessionStorage.length") == 0


def test_the_link_signs_in_and_its_token_travels_only_as_a_header(page, store, shared_service):
    store.put("x", GRID)
    link = subprocess.check_output([*COMMAND, "console", "--store", store.path], text=True).strip()
    token, requests = link.partition("#token=")[2], []
    page.on("request", lambda request: requests.append(request))
    page.goto(link)
    names(page).click()
    expect(fact(page, "statistics", "max")).to_have_text("11")
    assert token not in page.url and token not in page.content()
    for request in requests:
        assert request.url.startswith(shared_service.url)
        assert token not in request.url.partition("#")[0]
        assert not request.headers.get("referer")
    page.go_back()
    expect(page.locator("#absent")).to_contain_text("Choose a tensor")
    assert token not in page.url


def test_the_table_is_live_searchable_and_paged(page, store, shared_service):
    page.add_init_script("window.setInterval = () => {}")  # so only events can refresh it
    visit(page, shared_service)
    expect(page.locator("#no-rows")).to_contain_text("empty")
    every = [f"item/{i:02}" for i in range(45)]
    for name in every:
        store.put(name, GRID)
    expect(page.locator("#counts")).to_contain_text("45 names")
    expect(names(page)).to_have_text(every[:20])
    expect(page.locator("#rows tr").first).to_contain_text("[3, 4]float6496 B")
    for shown in (every[20:40], every[40:]):
        page.get_by_role("button", name="Next").click()
        expect(names(page)).to_have_text(shown)
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    for name in every[40:]:
        store.delete(name)
    expect(names(page)).to_have_text(every[20:40])
    page.get_by_role("button", name="Previous").click()
    expect(names(page)).to_have_text(every[:20])
    page.get_by_label("Search names").fill("M/3")
    expect(names(page)).to_have_text(every[30:40])
    page.get_by_label("Search names").fill("nothing")
    expect(page.locator("#no-rows")).to_have_text("No name matches.")


def test_one_tensor(page, store, shared_service):
    array = np.tile(np.arange(40.0), (30, 1)).astype(ml_dtypes.bfloat16)
    array[0, 1] = np.nan
    store.put("x", array, metadata={"unit": "kPa"})
    with python(
        "t = tl.connect(sys.argv[1]).get('x'); print(flush=True); input()", store.path
    ) as p:
        p.stdout.readline()
        visit(page, shared_service, name="x")
        expect(fact(page, "holders", p.pid)).to_contain_text("tl.connect")
        expect(page.locator("#rows .tag")).to_have_text("held")
        p.communicate("\n")
    expect(fact(page, "metadata", "unit")).to_have_text("kPa")
    expect(fact(page, "statistics", "NaN")).to_have_text("1")
    assert pixel(page, 1, 0) == [244, 63, 140, 255]
    assert pixel(page, 0, 5)[1] < pixel(page, 20, 5)[1] < pixel(page, 39, 5)[1]
    page.locator("#picture canvas").hover(position={"x": 4, "y": 14})
    expect(page.locator("#probe")).to_have_text("[1, 0] = 0")

    show_slice(page, "2:4, ::-16")
    expect(page.locator(".cells span")).to_have_text(["39", "23", "7"] * 2)
    expect(fact(page, "layout", "byte strides")).to_have_text("[80, -32]")
    store.put("x", array + 1)
    expect(page.locator(".cells span")).to_have_text(["40", "24", "8"] * 2)
    show_slice(page, "3")
    expect(page.locator("#picture .trace")).to_be_visible()
    show_slice(page, "3, 3")
    expect(page.locator(".cells span")).to_have_text(["4"])
    show_slice(page, "0, 1")
    expect(page.locator(".cells span")).to_have_text(["NaN"])
    show_slice(page, "5:5")
    expect(page.locator("#picture")).to_contain_text("no elements")
    show_slice(page, "99")
    expect(page.locator("#slice-error")).to_contain_text("out of bounds")
    expect(page.locator("#holders")).to_have_text("No process holds it")
    store.delete("x")
    expect(page.locator("#absent")).to_contain_text("Nothing has this name")


def test_an_image_keeps_its_colours_and_a_mutable_one_is_followed(page, store, shared_service):
    store.put("frame", np.full((3, 16, 32), [[[200]], [[100]], [[50]]], "uint8"), mutable=True)
    visit(page, shared_service, name="frame")
    expect(page.locator("#caption")).to_have_text("Image")
    assert pixel(page, 31, 15) == [200, 100, 50, 255]
    store.get("frame", writable=True)[0] = 250
    expect(fact(page, "statistics", "max")).to_have_text("250")
    assert pixel(page, 31, 15) == [250, 100, 50, 255]


def test_text_stays_text_and_the_snippets_run(page, store, shared_service, tmp_path):
    if not shutil.which("curl"):
        unavailable("curl is not installed")
    name, turning, shown = f"a/\u202e{MARKUP}", f"\u202e{MARKUP}", f"\\u202e{MARKUP}"
    bundle = {"first": GRID[0], "layers": [{MARKUP: GRID}], "note": turning}
    store.put(name, bundle, metadata={turning: turning})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit(page, shared_service)
    expect(names(page)).to_have_text([f"a/{shown}"])
    names(page).click()
    expect(page.locator("#members .name")).to_have_text(["first", f"layers.0.{MARKUP}"])
    expect(page.locator("#metadata > *")).to_have_text([shown, shown])
    expect(fact(page, "values", "note")).to_have_text(shown)
    page.get_by_label("Search members").fill("IMG")
    page.locator("#members .name").click()
    expect(fact(page, "layout", "shape")).to_have_text("[3, 4]")
    show_slice(page, "1:, ::2")
    expect(fact(page, "layout", "shape")).to_have_text("[2, 2]")
    assert page.locator("main img").count() == 0
    assert "\u202e" not in page.title() + page.locator("body").text_content()

    page.get_by_role("button", name="Copy").click()
    code = eventually(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert run_python(f"{code}\nprint(array.tolist())") == str(GRID[1:, ::2].tolist())
    page.get_by_role("button", name="curl").click()
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = page.locator("#snippet").text_content()
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=env, capture_output=True)
    assert np.array_equal(np.load(tmp_path / "tensor.npy"), GRID[1:, ::2])
    other = page.context.new_page()  # the refusal is logged, which `page` would count as a fault
    other.goto(shared_service.url)
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        other.evaluate("document.body.innerHTML = '<b>markup</b>'")


def test_capacity_spilling_and_a_restart_with_no_token(page, serve, tmp_path):
    service = serve("--no-auth", "--capacity", "8MiB", "--spill-dir", tmp_path, http=True)
    store = service.connect()
    store.put("old", np.ones(4 * MIB, "uint8"))
    store.put("gone", np.ones(2 * MIB, "uint8"))
    held = store.get("gone")
    store.put("new", np.ones(3 * MIB, "uint8"))
    store.delete("gone")
    page.goto(f"{service.url}/#name=old")
    for state, size in {"stored": 3, "retired": 2, "spilled": 4}.items():
        expect(page.locator(f"#legend .{state} b")).to_have_text(f"{size}.0 MiB")
    widths = [page.locator(f"#bar .{s}").bounding_box()["width"] for s in ("stored", "retired")]
    assert widths[0] / widths[1] == pytest.approx(1.5, abs=0.05)
    expect(page.locator("#absent")).to_contain_text("spilled")
    assert store.info("old").spilled
    page.get_by_role("button", name="Bring it into memory").click()
    expect(fact(page, "statistics", "mean")).to_have_text("1")
    del held

    service.options[-1] = service.url.rpartition(":")[2]  # the same port again
    service.kill()
    expect(page.locator("#status")).to_have_text("Reconnecting")
    service.start()
    store.put("after", GRID)
    expect(names(page)).to_have_text(["after", "new", "old"])
    expect(page.locator("#status")).to_have_text("Live")


def test_a_link_shows_what_it_keeps(page, store, shared_service):
    store.link("corner", store.share(np.arange(MIB // 8).reshape(-1, 4))[1:3, ::2])
    visit(page, shared_service)
    expect(page.locator("#rows .tag")).to_have_text("link")
    expect(page.locator("#legend .linked")).to_contain_text("Kept for links 1.0")
    names(page).click()
    expect(fact(page, "statistics", "max")).to_have_text("10")
    expect(fact(page, "layout", "keeps in memory")).to_contain_text("1.0")
    expect(page.locator("#bases li")).to_have_text("NamelessKept for this link alone1.0 MiB")
    for name in "ab":
        store.put(name, GRID)
    store.link("corner", {"a": store.get("a"), "b": store.get("b")})
    store.delete("a")
    expect(page.locator("#bases li")).to_contain_text(["aformer version", "bversion"])
    page.locator("#bases a").click()
    expect(page.locator("#name")).to_have_text("b")
    store.delete("b")
    store.rename("corner", "moved")
    expect(names(page)).to_have_text(["moved"])


def test_both_themes_and_a_narrow_page(page, store, shared_service):
    store.put("wide" * 50, np.zeros((2,) * 12), metadata={"long": "text" * 500})
    visit(page, shared_service, name="wide" * 50)
    expect(page.locator("#preview")).to_be_visible()
    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", colour)[0]) > 128) == is_light
    for width in (1400, 380):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def cells(page, column):
    return page.locator(f"#cells tbody td:nth-child({column + 2})")


def show_rows(page, text):
    page.get_by_label("Rows", exact=True).fill(text)
    page.get_by_label("Rows", exact=True).press("Enter")


def test_a_table_is_a_grid_with_pages_and_a_box_for_rows(page, store, shared_service):
    texts = [
        None,
        "null",
        "",
        MARKUP,
        "a\nb\u202e",
        "long " * MIB,
        "x" + '"' * 999,
        *map(str, range(7, 40)),
    ]
    ids = np.iinfo("u8").max - np.arange(40, dtype="u8")
    store.put("t", {"id": ids, MARKUP: tl.column(texts), "x": np.arange(80).reshape(40, 2)})
    visit(page, shared_service, name="t")
    expect(page.locator("#rows tr")).to_contain_text("40 rows")
    expect(page.locator("#cells th a")).to_have_text(["id", MARKUP, "x"])
    expect(cells(page, 0)).to_have_text([str(each) for each in ids[:15]])
    shown = cells(page, 1).all_text_contents()
    assert shown[:5] == ["null", "null", '""', MARKUP, "a↵b\\u202e"]
    assert shown[5:7] == [texts[5][:196] + "...", "x" + '"' * 97 + "..."]
    assert page.locator("#cells .null").count() == 1 and page.locator("main img").count() == 0

    numbers = page.locator("#cells td.row")
    for button, rows in {"Page after": range(15, 30), "Last page": range(30, 40)}.items():
        page.get_by_label(button).click()
        expect(numbers).to_have_text([str(row) for row in rows])
    expect(page.locator("#grid-range")).to_have_text("40 rows · page 3 of 3")
    expect(page.get_by_label("Page after")).to_be_disabled()
    show_rows(page, "::-2")
    expect(numbers.first).to_have_text("39")
    page.get_by_label("Page after").click()
    expect(numbers).to_have_text(["9", "7", "5", "3", "1"])
    show_rows(page, "[9, 8, -1]")
    expect(cells(page, 2)).to_have_text(["[18, 19]", "[16, 17]", "[78, 79]"])
    numbers.get_by_text("8").click()
    expect(page.locator("#cells td")).to_have_text([str(ids[8]), "8", "[16, 17]"])
    page.get_by_label("Page before").click()
    expect(page.locator("#cells td")).to_have_text([str(ids[7]), "7", "[14, 15]"])
    show_rows(page, "40")
    expect(page.locator("#slice-error")).to_contain_text("no row 40")
    show_rows(page, "")
    page.set_viewport_size({"width": 380, "height": 800})
    expect(numbers).to_have_count(15)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380

    page.locator("#cells th a").nth(1).click()
    expect(page.locator("#members .name")).to_have_text(["id", MARKUP, "x"])
    expect(fact(page, "layout", "type")).to_have_text("large_string")
    show_rows(page, "10:12")
    expect(cells(page, 0)).to_have_text(["10", "11"])
    page.locator("#members .name").last.click()
    expect(fact(page, "statistics", "max")).to_have_text("79")
    expect(page.locator("#grid")).to_be_hidden()
    page.get_by_role("link", name="Show the whole table").click()
    store.put("t", ["only", "two"])
    expect(cells(page, 0)).to_have_text(["only", "two"])


def test_the_snippets_fit_the_kind(page, store, shared_service, tmp_path):
    if not shutil.which("curl"):
        unavailable("curl is not installed")
    store.put("t", {"n": np.arange(3), MARKUP: tl.column(["a", "b", "c"])})
    store.put("p", {"n": np.arange(3), "in": {7: tl.pickled(range(4))}})
    programs, commands = [], []

    def copy(last_line, result, **place):
        page.get_by_role("button", name="Python").click()
        visit(page, shared_service, **place)
        expect(page.locator("#snippet")).to_contain_text(last_line)
        programs.append(f"{page.locator('#snippet').text_content()}\nprint({result})")
        page.get_by_role("button", name="curl").click()
        commands.append(page.locator("#snippet").text_content())

    visit(page, shared_service, name="t")
    copy("data.table()", "table.num_rows", name="t")
    copy("row = ", "row['n']", name="t", slice="(+02)")
    copy(".take(", "rows['n'].tolist()", name="t", take="2, 0")
    copy("rows = column", "rows.tolist()", name="t", member=MARKUP, slice="None:None:-1")
    copy("unpickle()", "value", name="p", member="in.7")
    expect(page.locator("#unopened")).to_contain_text("builtins.range")
    expect(page.locator("#unopened")).to_contain_text("not opened")
    expect(page.locator("#slicer")).to_be_hidden()
    printed = run_python("\n".join(programs)).splitlines()
    assert printed == ["3", "2", "[2, 0]", "['c', 'b', 'a']", "range(0, 4)"]

    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = " && ".join(commands[2:])
    said = subprocess.run(
        script, shell=True, check=True, cwd=tmp_path, env=env, capture_output=True
    )
    assert json.loads(said.stdout)["kind"] == "pickled"
    assert pa.ipc.open_file(tmp_path / "data.arrow").read_all()["n"].to_pylist() == [2, 0]
    assert pa.ipc.open_file(tmp_path / "column.arrow").read_all()[0].to_pylist() == ["c", "b", "a"]


def go(page, **place):
    page.evaluate("to => { location.hash = to }", urlencode(place))


def test_numbers_are_exact_or_told_apart(page, store, shared_service):
    stamp, close = 1766000000123456789, 1001 + np.arange(32).reshape(4, 8) / 997
    wanted = {
        "double": (np.array(1234.5678), ["1234.5678"]),
        "single": (np.array([0.1, 1234.567, -0.0], "f4"), ["0.1", "1234.567", "-0"]),
        "signed": (stamp + np.arange(8), [str(stamp + i) for i in range(8)]),
        "unsigned": (np.array([2**64 - 1, 0], "u8"), [str(2**64 - 1), "0"]),
        "complex": (np.array([3 - 4.5j]), ["3-4.5j"]),
        "close": (close, [f"{value:.3f}".removesuffix(".000") for value in close.flat]),
    }
    values = {key: array for key, (array, _) in wanted.items()} | {"n": -stamp}
    store.put("x", values, metadata={"time": stamp, "in": [{"a": stamp}, f":{stamp},", 0.1]})
    visit(page, shared_service)
    for member, (_, texts) in wanted.items():
        go(page, name="x", member=member)
        expect(page.locator(".cells span")).to_have_text(texts)
    expect(page.locator("#caption")).to_contain_text("rounded")
    page.locator(".cells span").nth(9).hover()
    expect(page.locator("#probe")).to_have_text(f"[1, 1] = {close[1, 1]}")
    expect(fact(page, "statistics", "max")).to_have_text(str(close.max()))
    expect(fact(page, "metadata", "time")).to_have_text(str(stamp))
    expect(fact(page, "metadata", "in")).to_have_text(f'[{{"a": {stamp}}}, ":{stamp},", 0.1]')
    expect(fact(page, "values", "n")).to_have_text(str(-stamp))
    go(page, name="x", member="signed")
    expect(fact(page, "statistics", "max")).to_have_text(str(stamp + 7))
    expect(fact(page, "statistics", "std")).to_have_text(f"{np.arange(8).std():.5f}")
    colours = page.locator(".cells span").evaluate_all("all => all.map(c => c.style.background)")
    assert len(set(colours)) == 8


def outline(page):
    """The heights of a line's upper and lower edges, from 0 at the top to 100."""
    points = np.array(re.findall(r"[\d.]+", page.locator(".trace").get_attribute("d")), float)
    return np.split(points[1::2], 2)


def test_spikes_tones_and_outliers_are_drawn(page, store, shared_service):
    spikes, matrix = np.zeros(100_000, "f4"), np.zeros((1024, 1024), "f4")
    spikes[4321::10_000] = 5
    matrix[5, 7], matrix[601, 903] = np.nan, -1e6
    tone = np.sin(2 * np.pi * 128 * np.arange(160_000) / 16_000)
    image = np.full((512, 512, 3), 0.5, "f4")
    image[3, 5, 1], image[301, 401, 2] = np.nan, 900
    store.put("x", {"spikes": spikes, "tone": tone, "matrix": matrix, "image": image})
    visit(page, shared_service, name="x")
    expect(page.locator(".down span")).to_have_text(list("012345"))
    expect(page.locator(".across span").nth(1)).to_have_text("20,000")
    assert (outline(page)[0] < 5).sum() == 10
    go(page, name="x", member="tone")
    expect(fact(page, "layout", "shape")).to_have_text("[160000]")
    upper, lower = outline(page)
    assert upper.max() < 5 and lower.min() > 95
    go(page, name="x", member="matrix")
    expect(fact(page, "statistics", "min")).to_have_text("-1000000")
    expect(fact(page, "statistics", "NaN")).to_have_text("1")
    expect(page.locator(".ring")).to_have_count(1)
    assert pixel(page, 1, 1) == [244, 63, 140, 255]
    assert pixel(page, 903 // 4, 601 // 4) != pixel(page, 0, 0)
    go(page, name="x", member="image")
    expect(page.locator("#caption")).to_contain_text("white at 1, with outliers in 1 cell")
    expect(page.locator(".ring")).to_have_count(2)
    assert pixel(page, 2, 1) == [244, 63, 140, 255]
    assert pixel(page, 0, 0) == [128, 128, 128, 255]


def test_a_huge_tensor_is_read_whole_on_request(page, serve):
    service = serve("--capacity", "600MiB", http=True)
    store, huge = service.connect(), np.broadcast_to(np.float64(0), (2, 33 * MIB))
    store.put("x", huge, mutable=True)
    store.get("x", writable=True)[1, 12345] = np.nan
    visit(page, service, name="x")
    expect(page.locator("#exact")).to_be_visible()
    expect(page.locator("#sampled")).to_have_text("A sample of 16,384 values")
    page.locator("#exact").click()
    expect(fact(page, "statistics", "NaN")).to_have_text("1")
    expect(page.locator("#sampled")).to_have_text(f"From all {huge.size:,} values")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#sampled")).to_contain_text("A sample")


def test_a_pale_image_stays_pale(page, store, shared_service):
    colours = {"bytes": [250, 235, 240], "unit": [1.02, 0.92, 0.94], "wide": [5000, 4700, 4800]}
    store.put("x", {key: np.full((16, 16, 3), rgb, "f4") for key, rgb in colours.items()})
    visit(page, shared_service)
    for member, white in {"bytes": 255, "unit": 1, "wide": 5000}.items():
        go(page, name="x", member=member)
        expect(page.locator("#caption")).to_have_text(f"Image, black at 0 and white at {white}")
        wanted = np.minimum(np.array(colours[member]) / white, 1) * 255
        assert pixel(page, 3, 3)[:3] == pytest.approx(wanted, abs=1)


def test_all_that_is_shown_is_of_one_version(page, store, shared_service):
    sizes = itertools.count(3)

    def put():
        size = next(sizes)
        store.put("x", {f"m{size}": np.full((size, 2), size)}, metadata={"size": size})

    put()
    page.route(
        re.compile(r"/v1/\w+/x"), lambda route: (put(), route.continue_())
    )  # before each request
    visit(page, shared_service, name="x")
    read = "all => all.map(node => node.innerText)"
    parts, seen = page.locator("#members, #layout, #statistics, #metadata"), set()
    while len(seen) < 3:
        expect(fact(page, "metadata", "size")).not_to_have_text(str(max(seen, default=0)))
        members, statistics, layout, metadata = parts.evaluate_all(read)
        seen.add(size := int(metadata.split()[1]))
        assert members.split()[0] == f"m{size}" and layout.startswith(f"shape\n[{size}, 2]")
        assert statistics.startswith(f"min\n{size}\n")
    page.unroute_all(behavior="ignoreErrors")


def test_a_suspended_service_is_not_live_and_a_failed_restore_is_told(page, serve, tmp_path):
    service = serve("--capacity", "8MiB", "--spill-dir", tmp_path, http=True)
    store = service.connect()
    store.put("old", np.ones(5 * MIB, "uint8"))
    store.put("new", np.ones(5 * MIB, "uint8"))
    held = store.get("new")
    visit(page, service, name="old")
    page.get_by_role("button", name="Bring it into memory").click()
    expect(page.locator("#trouble")).to_contain_text("Could not bring it into memory")
    os.kill(service.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#status")).to_have_text("Reconnecting")
        expect(page.locator("#stale")).to_contain_text("as it was at")
    finally:
        os.kill(service.pid, signal.SIGCONT)
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.locator("#stale")).to_be_hidden()
    expect(page.locator("#trouble")).to_contain_text("Could not bring it into memory")
    del held
    page.get_by_role("button", name="Bring it into memory").click()
    expect(fact(page, "statistics", "mean")).to_have_text("1")
    expect(page.locator("#trouble")).to_be_hidden()


def test_names_and_members_can_be_told_apart(page, store, shared_service):
    long = [f"{'run/' * 20}{i}{'/weights' * 10}" for i in range(2)]
    for name in (*long, "b", "b "):
        store.put(name, np.array(len(name)))
    store.put("x", {"a.b": np.array(1), "a": {"b": np.array(2)}, long[0]: np.array(3)})
    visit(page, shared_service, name="x")
    expect(names(page)).to_have_text(["b", "b␣", *long, "x"])
    for at, member in enumerate(['["a.b"]', '["a","b"]', long[0]]):
        page.locator("#members a").nth(at).click()
        expect(page.locator("#member-name")).to_have_text(member)
        expect(page.locator(".cells span")).to_have_text([str(at + 1)])
    is_cut = "all => all.some(cell => cell.scrollWidth > cell.clientWidth)"
    assert not page.locator("td.name").evaluate_all(is_cut)
    go(page, queue="a/../b")  # which a browser would take for "b"
    expect(page.locator("#absent")).to_contain_text("'..' part")


def test_sorting_totals_a_reload_and_the_keyboard(page, store, shared_service):
    every = [f"item/{i:02}" for i in range(45)]
    for i, name in enumerate(every):
        store.put(name, np.zeros((i + 1, 4096), "u1"))
    store.put("other", GRID)
    visit(page, shared_service)
    page.get_by_role("button", name="Sort by age").click()
    page.get_by_role("button", name="Sort by age").click()
    expect(names(page).first).to_have_text("other")
    page.keyboard.type("/item")
    page.get_by_role("button", name="Sort by size").click()
    largest = every[::-1]
    for first in (0, 20):
        expect(names(page)).to_have_text(largest[first : first + 20])
        page.get_by_role("button", name="Next").click()
    names(page).get_by_text("item/02").click()
    page.reload()
    expect(names(page)).to_have_text(largest[40:])
    expect(page.locator("#name")).to_have_text("item/02")
    expect(page.get_by_label("Search names")).to_have_value("item")
    expect(page.locator("#range")).to_have_text("41\N{EN DASH}45")
    expect(page.locator("#totals")).to_have_text("of 45 names · 4.2 MiB in memory")
    page.get_by_role("button", name="Previous").click()
    expect(names(page)).to_have_text(largest[20:40])

    for key in ("/", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#name")).to_have_text(largest[21])
    expect(page.get_by_label("Slice")).to_be_focused()
    page.keyboard.press("Escape")
    expect(names(page).get_by_text(largest[21])).to_be_focused()
    for _ in ("Previous", "Next", "Delete", "Close", "Slice"):
        page.keyboard.press("Tab")
    expect(page.get_by_label("Slice")).to_be_focused()


def test_a_channel_is_watched_without_taking_from_it(page, store, shared_service):
    camera = store.channel(MARKUP, depth=4)
    with camera.subscribe() as recorder:
        visit(page, shared_service)
        page.get_by_role("button", name="Channels", exact=True).click()
        names(page).click()
        expect(page.locator("#waiting")).to_contain_text("Waiting for the next message")
        for shade in (10, 20, 30):
            frame = np.full((90, 160, 3), shade, "u1")
            camera.send({"frame": frame, "pose": np.full(3, shade + 1)}, metadata={"n": shade})
            expect(fact(page, "metadata", "n")).to_have_text(str(shade))
            assert pixel(page, 5, 5) == [shade] * 3 + [255]
        page.locator("#members").get_by_text("pose").click()
        expect(page.locator(".cells span")).to_have_text(["31"] * 3)
        lag = page.locator("#subscriptions td").nth(1)
        expect(lag).to_have_text("3")
        assert [recorder.receive(timeout=0).metadata["n"] for _ in range(3)] == [10, 20, 30]
        expect(lag).to_have_text("0")
        camera.send({"text": tl.column(["a", "b"])})
        expect(page.locator("#slice-error")).to_contain_text("pose")
        go(page, channel=MARKUP)
        expect(cells(page, 0)).to_have_text(["a", "b"])
    assert page.locator("main img").count() == 0
    camera.delete()
    expect(page.locator("#absent")).to_contain_text("No channel has this name")


def test_the_inventory_shows_each_owner_and_deletes(page, serve):
    service = serve(http=True)
    store = service.connect()
    store.put(MARKUP, np.ones(4 * MIB, "u1"))
    held = store.get(MARKUP)
    store.delete(MARKUP)
    store.queue("jobs").put(np.ones(2 * MIB, "u1"))
    camera = store.channel("camera")
    camera.subscribe("archive").close()
    camera.send(GRID)
    bearer = {"Authorization": f"Bearer {service.token}"}
    draft = {"name": "upload", "shape": [3], "dtype": "uint8"}
    assert page.request.post(f"{service.url}/v1/drafts", data=draft, headers=bearer).ok
    link = subprocess.check_output([*COMMAND, "console", "--store", store.path], text=True)
    page.goto(link.strip())
    expect(page.locator("#no-rows")).to_contain_text("The inventory shows who has the")
    page.locator("#gauge").press("Enter")
    retired = page.locator("[data-part=retired]")
    expect(retired).to_contain_text(f"{MARKUP}version 1deleted")
    expect(retired).to_contain_text(f"held by {os.getpid()}")
    expect(page.locator("#parts h3 b").first).to_have_text("4.0 MiB")
    expect(page.locator("[data-part=channels]")).to_contain_text("archive: lag 1, missed 0")
    assert page.locator("main img").count() == 0
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380

    def confirm(token):
        page.get_by_label("Full token").fill(token)
        page.locator("#confirmed").click()

    page.get_by_label("Delete the queue").click()
    page.locator("#confirmed").click()
    expect(page.locator("#confirm-error")).to_contain_text("takes the full token")
    confirm("wrong")
    expect(page.locator("#confirm-error")).to_contain_text("does not accept")
    assert store.queue("jobs").qsize() == 1
    confirm(service.token)
    expect(page.locator("[data-part=queues]")).to_have_count(0)
    assert store.queue("jobs").qsize() == 0
    page.get_by_label("Delete the draft “upload”").click()
    confirm(service.token)
    expect(page.locator("[data-part=drafts]")).to_have_count(0)
    assert store.stats().drafts == 0
    assert service.token not in page.evaluate("JSON.stringify(sessionStorage)")
    page.locator("#parts").get_by_role("link", name="camera").click()
    page.get_by_label("Delete the subscription").click()
    confirm(service.token)
    expect(page.locator("#subscriptions")).to_have_text("Nobody subscribes.")
    page.locator("#delete").click()
    confirm(service.token)
    expect(page.locator("#absent")).to_contain_text("No channel has this name")

    store.put("x", GRID)
    go(page, name="x")
    expect(fact(page, "statistics", "max")).to_have_text("11")
    page.locator("#delete").click()
    store.put("x", GRID + 1)
    confirm(service.token)
    expect(page.locator("#confirm-error")).to_contain_text("replaced meanwhile")
    page.get_by_role("button", name="Cancel").click()
    expect(fact(page, "statistics", "max")).to_have_text("12")
    page.locator("#delete").click()
    confirm(service.token)
    expect(page.locator("#absent")).to_contain_text("Nothing has this name")
    del held
