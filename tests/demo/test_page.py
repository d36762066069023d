"""The page of `mmdit demo`, served by the real command and used in a real browser."""

import contextlib
import io
import json
import os
import shlex
import shutil
import signal
import socket
import tempfile
import urllib.error
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile
from helpers import exit_codes, free_port, mmdit, start, tiny_pipeline, train_words, wait_for
from PIL import Image

from mmdit_diffusers import MMDiTPipeline, generators

playwright = pytest.importorskip("playwright.sync_api", reason="The browser tests need playwright, from the dev extra.")
expect = playwright.expect

SCRIPT = "<script>window.ran = true</script><img src=x onerror='window.ran = true'>"
PATIENCE = 120_000  # milliseconds, on a busy machine


@dataclass
class Server:
    port: int
    pid: int
    temporary: Path

    @property
    def address(self):
        return f"http://127.0.0.1:{self.port}"


def in_temporary_folder():
    """The server that it is forked from has looked its own up already."""
    tempfile.tempdir = os.environ["TMPDIR"]


@contextlib.contextmanager
def serving(source, folder, **environment):
    port = free_port()
    log = folder / "demo.log"
    log.touch()
    (folder / "tmp").mkdir()
    arguments = ["demo", str(source), "--port", str(port), "--mixed_precision", "no"]
    process = start(arguments, log, in_temporary_folder, TMPDIR=str(folder / "tmp"), **environment)
    try:
        wait_for(lambda: "Ctrl+C" in log.read_text() or not process.is_alive())
        assert process.is_alive(), log.read_text()
        yield Server(port, process.pid, folder / "tmp")
    finally:
        process.terminate()
        codes = exit_codes(process)
    assert codes == [0] and "Traceback" not in log.read_text(), log.read_text()
    assert not list((folder / "tmp").glob("mmdit-demo-*"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_pipeline(class_names=["cat", "dog", SCRIPT, *(f"kind {index}" for index in range(3000))]).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """In an environment that asks Gradio to listen everywhere and to serve the model's folder."""
    loose = {"GRADIO_SERVER_NAME": "0.0.0.0", "GRADIO_ALLOWED_PATHS": str(model)}
    with serving(model, tmp_path_factory.mktemp("server"), **loose) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("The browser tests need Chromium on the PATH; on Debian, run: apt-get install chromium")
    with playwright.sync_playwright() as driver:
        expect.set_options(timeout=PATIENCE)
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu-compositing"])


class Visitor:
    def __init__(self, page):
        self.page = page
        self.command = page.locator("#command textarea")

    def click(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).click()

    def fill(self, label, value):
        self.page.get_by_label(label, exact=True).fill(str(value))

    def choose(self, label, typed, option):
        self.fill(label, typed)
        self.click(option, "option")
        self.page.keyboard.press("Escape")

    def wait_for_command(self, part):
        self.page.wait_for_function(
            "part => document.querySelector('#command textarea').value.includes(part)", arg=part
        )

    def pick(self, index, noise):
        self.page.locator("#pictures button.thumbnail-item").nth(index).click()
        self.wait_for_command(noise)

    def fetch(self, locator, attribute):
        return self.page.request.get(locator.get_attribute(attribute)).body()

    def download(self, name):
        return self.fetch(self.page.locator(f"#files a[download='{name}']"), "href")

    def data_set(self):
        with self.page.expect_download() as download:
            self.page.get_by_text("Download all as a data set").click()
        return zipfile.ZipFile(download.value.path())

    def expect_message(self, text):
        expect(self.page.locator(".toast-body").filter(has_text=text)).to_be_visible()


@pytest.fixture
def visit(browser):
    """Opens the page. At the end, no visitor may have run a user's text as code, or asked another server."""
    context = browser.new_context(reduced_motion="reduce")
    context.set_default_timeout(PATIENCE)
    asked = []
    context.on("request", lambda request: asked.append(request.url))

    def open_page(server):
        page = context.new_page()
        page.goto(server.address)
        return Visitor(page)

    yield open_page
    assert [page.evaluate("window.ran") for page in context.pages] == [None] * len(context.pages)
    assert [url for url in asked if not url.startswith(("http://127.0.0.1:", "blob:", "data:"))] == []
    context.close()


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data) if isinstance(data, bytes) else data)).astype(int)


def assert_same(first, second):
    assert np.abs(np.asarray(first, int) - np.asarray(second, int)).max() <= 1


def run_command(text):
    mmdit(*shlex.split(text)[1:])


def test_drawing_varying_and_morphing(server, visit, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    visitor = visit(server)
    other = visit(server)
    visitor.choose("Classes", "<scr", SCRIPT)
    visitor.fill("Seed", 5)
    visitor.fill("Pictures of each", 2)
    other.fill("Seed", 6)
    visitor.click("Draw")
    other.click("Draw")
    other.wait_for_command("6:0")
    visitor.wait_for_command("5:0")
    other.pick(3, "cat --noise 6:3")
    visitor.pick(3, "5:3")
    expect(visitor.page.locator("#pictures").get_by_text(SCRIPT)).to_have_count(2)

    # The page, its command, `mmdit sample` and Python agree.
    picked = pixels(visitor.download("00003.png"))
    run_command(visitor.command.input_value())
    assert_same(pixels("again.png"), picked)
    mmdit("sample", model, class_labels=["cat", SCRIPT], num_images=2, seed=5, mixed_precision="no", output="drawn")
    assert_same(pixels("drawn/00003.png"), picked)
    pipe = MMDiTPipeline.from_pretrained(model)
    assert_same(pipe(class_labels=SCRIPT, generator=generators(5, [3])).images[0], picked)
    archive = visitor.data_set()
    rows = [json.loads(line) for line in archive.read("metadata.jsonl").splitlines()]
    assert [row["label"] for row in rows] == ["cat", "cat", SCRIPT, SCRIPT]
    assert np.array_equal(pixels(archive.read("00003.png")), picked)

    visitor.click("Morph", "tab")
    visitor.click("Start from the picked picture")
    visitor.click("Morph to the picked picture")
    visitor.expect_message("then pick another")
    visitor.pick(0, "5:0")
    visitor.click("Morph to the picked picture")
    strip = pixels(visitor.fetch(visitor.page.locator("#strip img"), "src"))
    assert_same(strip[2:-2:8, 2:66:8], picked)
    assert_same(strip[2:-2:8, -66:-2:8], pixels("drawn/00000.png"))
    assert Image.open(io.BytesIO(visitor.fetch(visitor.page.locator("#animation img"), "src"))).n_frames == 22
    run_command(visitor.page.locator("#morph-command textarea").input_value())
    assert_same(pixels("strip.png")[2:-2:7, 5 * 58 + 2 :: 7][:, :8], strip[2:-2:8, 5 * 66 + 2 :: 8][:, :8])

    visitor.click("Variations", "tab")
    visitor.click("Vary the picked picture")
    visitor.wait_for_command("5:0x")
    varied = pixels(visitor.download("00000.png"))
    run_command(visitor.command.input_value())
    assert_same(pixels("again.png"), varied)
    distances = [np.abs(varied - pixels(f"drawn/0000{index}.png")).mean() for index in (0, 1)]
    assert 0 < distances[0] < distances[1] / 2

    visitor.fill("Pictures of each", 60)
    visitor.click("Draw")
    visitor.expect_message("draws up to 100")


def test_inpainting(server, visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(photo).save("photo.png")
    visitor = visit(server)
    page = visitor.page
    visitor.click("Redraw", "tab")
    page.locator("#start input[type=file]").set_input_files("photo.png")
    canvas = page.locator("#canvas canvas").first
    wait_for(lambda: len(np.unique(pixels(canvas.screenshot())[::8, ::8, 0])) > 40)  # the photo is on it

    box = canvas.bounding_box()
    middle = box["x"] + box["width"] / 2
    page.mouse.move(middle - 80, box["y"] + box["height"] * 0.75)
    page.mouse.down()
    page.mouse.move(middle + 80, box["y"] + box["height"] * 0.75)
    page.mouse.up()
    visitor.click("Redraw")
    visitor.wait_for_command("--mask_image mask.png")
    visitor.click("Variations", "tab")

    for name in ("start.png", "mask.png", "00000.png"):
        Path(name).write_bytes(visitor.download(name))
    mask = pixels("mask.png") > 0
    assert mask[5:].sum() >= 3 and not mask[:5].any()
    assert np.array_equal((pixels("00000.png") != photo).any(axis=2), mask)
    run_command(visitor.command.input_value())
    assert_same(pixels("again.png"), pixels("00000.png"))


def test_attributes_a_control_picture_and_bands_from_the_hub(visit, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attributes = [
        {"name": "dose", "kind": "number", "features": 2, "knots": [0.0, 10.0]},
        {"name": SCRIPT, "kind": "category", "features": 3, "values": ["round", "flat"]},
        {"name": "tags", "kind": "tags", "features": 3, "values": ["red", SCRIPT]},
    ]
    control = {"mean": [0.0], "std": [1.0], "factor": 1}
    pipe = tiny_pipeline(sample_size=[8, 8], in_channels=5, class_names=None, attributes=attributes, control=control)
    pipe.register_to_config(pixels={"dtype": "uint16", "black": [0] * 5, "white": [4095] * 5})
    pipe.push_to_hub("me/bands")
    Image.linear_gradient("L").save("outline.png")
    with serving("me/bands", tmp_path) as server:
        visitor = visit(server)
        visitor.fill("dose", SCRIPT[:30])
        visitor.click("Draw")
        visitor.expect_message(f"takes a number, not '{SCRIPT[:30]}'")
        visitor.fill("dose", 7.5)
        visitor.choose(SCRIPT, "fl", "flat")
        visitor.choose("tags", "<", SCRIPT)
        visitor.page.locator("#control input[type=file]").set_input_files("outline.png")
        visitor.page.locator("#seen img").wait_for()
        visitor.click("Draw")
        visitor.wait_for_command("dose=7.5")
        values = tifffile.imread(io.BytesIO(visitor.download("00000.tiff")))
        run_command(visitor.command.input_value())
        assert_same(tifffile.imread("again.tiff"), values)
        row = json.loads(visitor.data_set().read("metadata.jsonl").splitlines()[0])
        assert (row["dose"], row[SCRIPT], row["tags"]) == (7.5, "flat", [SCRIPT])

        enlarged = visitor.page.locator("#picked img")
        in_colour = enlarged.get_attribute("src")
        visitor.click("Band 5", "radio")
        expect(enlarged).not_to_have_attribute("src", in_colour)
        assert_same(pixels(visitor.fetch(enlarged, "src"))[::40, ::40], np.round(values[..., 4] / 4095 * 255))
        visitor.page.close()


def test_watching_a_live_run(visit, shapes, tmp_path):
    run = tmp_path / "run"
    arguments = train_words(run, shapes, 10**6, checkpointing_steps=20, previews=True)
    trainer = start(["train", *arguments], tmp_path / "train.log")

    def train_until(condition):
        """It is paused in between, to leave the page something certain to show."""
        os.kill(trainer.pid, signal.SIGCONT)
        wait_for(condition)
        os.kill(trainer.pid, signal.SIGSTOP)

    try:
        train_until((run / "run.json").exists)
        with serving(run, tmp_path) as server:
            visitor = visit(server)
            page = visitor.page
            expect(page.locator("#progress")).to_contain_text("Getting ready")
            visitor.click("Draw", "tab")
            expect(page.get_by_text("Drawing starts with")).to_be_visible()

            train_until((run / "checkpoint-20").exists)
            visitor.click("Draw")
            visitor.wait_for_command("checkpoint-20")
            train_until((run / "checkpoint-40").exists)
            visitor.click("Next seed")
            visitor.wait_for_command("checkpoint-40 --class_labels left --noise 1:0")

            visitor.click("Watch", "tab")
            expect(page.locator("#progress")).to_contain_text("of the budget")
            expect(page.locator("#preview")).to_contain_text("Step 40")
            page.get_by_label("number input for Previews through time").fill("1")
            expect(page.locator("#preview")).to_contain_text("Step 20")
            shown = pixels(visitor.fetch(page.locator("#preview img"), "src"))
            assert np.array_equal(shown, pixels(run / "previews" / "step-20.png"))

            trainer.terminate()
            os.kill(trainer.pid, signal.SIGCONT)
            expect(page.locator("#progress")).to_contain_text("Stopped at step")
            expect(page.locator("#progress")).to_contain_text("Copies of training images")
            expect(page.locator("#loss canvas, #loss svg.marks")).to_be_visible()
            page.close()
    finally:
        trainer.kill()


def ask(server, route, body=None, **headers):
    """The status and the text of the answer."""
    request = urllib.request.Request(server.address + route, body, {"Content-Type": "application/json"} | headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_the_server_keeps_to_this_machine_and_to_its_own_results(server, model):
    listening = [found.laddr for found in psutil.Process(server.pid).net_connections() if found.status == "LISTEN"]
    assert listening == [("127.0.0.1", server.port)]
    assert json.loads(ask(server, "/config")[1])["analytics_enabled"] is False
    assert ask(server, "/config", Host="elsewhere.invalid")[0] == 403
    assert ask(server, "/gradio_api/upload", b"", Origin="http://elsewhere.invalid")[0] == 403
    assert ask(server, "/gradio_api/deep_link?session_hash=a")[0] == 404
    assert ask(server, "/gradio_api/upload", bytes(21 * 2**20 + 1))[0] == 413

    [results] = server.temporary.glob("mmdit-demo-*")
    (results / "own.txt").write_text("ours")
    assert ask(server, f"/gradio_api/file={results}/own.txt") == (200, "ours")
    refusal = (403, "The page serves only its own results.")
    for name in (model / "model_index.json", f"{results}/../../demo.log", f"{server.address}/config"):
        assert ask(server, f"/gradio_api/file={name}") == refusal
        event = {
            "fn_index": 0,
            "session_hash": "a",
            "data": [{"path": str(name), "meta": {"_type": "gradio.FileData"}}],
        }
        assert ask(server, "/gradio_api/queue/join", json.dumps(event).encode()) == refusal


def test_a_port_that_is_taken_gets_a_message(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = start(["demo", str(model), "--port", str(taken.getsockname()[1])], tmp_path / "log")
        assert exit_codes(process) == [1]
    assert "choose another --port" in (tmp_path / "log").read_text()
