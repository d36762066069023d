"""How long `mmdit demo` takes to come up, and eight pictures to appear after a click. It needs Chromium."""

import argparse
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from harness import ROOT, report
from playwright.sync_api import Page, sync_playwright

# Timed in the browser, from the click until every new picture has loaded and a frame has been painted.
TIME_A_CLICK = """async () => {
    const pictures = () => [...document.querySelectorAll("#pictures img")];
    const before = new Set(pictures().map(picture => picture.src));
    const isNew = picture => !before.has(picture.src) && picture.complete && picture.naturalWidth > 0;
    const start = performance.now();
    [...document.querySelectorAll("button")].find(button => button.textContent.trim() === "Next seed").click();
    while (pictures().filter(isNew).length < 8) await new Promise(resolve => setTimeout(resolve, 5));
    await new Promise(requestAnimationFrame);
    return (performance.now() - start) / 1000;
}"""


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(page: Page, pipeline: str, clicks: int) -> list[dict[str, object]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", "from mmdit_diffusers.cli import main; main()", "demo", pipeline, f"--port={port}"]
    start = time.perf_counter()
    server = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        if not any(line.startswith("Open ") for line in server.stdout):
            sys.exit("The server did not start.")
        listening = time.perf_counter() - start
        start_cpu = cpu_seconds(server)
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_role("button", name="Draw", exact=True).wait_for()
        usable = time.perf_counter() - start
        time.sleep(1)  # as a person would
        first = page.evaluate(TIME_A_CLICK)
        clicks_cpu = cpu_seconds(server)
        later = []
        for _ in range(clicks):
            time.sleep(0.5)
            later.append(page.evaluate(TIME_A_CLICK))
        click_cpu = (cpu_seconds(server) - clicks_cpu) / clicks
    finally:
        server.terminate()
        server.wait()
    return [
        {"what": "from the command until it listens", "seconds": listening, "server's CPU seconds": start_cpu},
        {"what": "until the page is shown", "seconds": usable},
        {"what": "eight pictures, first click", "seconds": first},
        {
            "what": f"eight pictures, median of {clicks} more",
            "seconds": statistics.median(later),
            "server's CPU seconds": click_cpu,
        },
        {"what": "the slowest of those", "seconds": max(later)},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipeline", default=str(ROOT / "pretrained" / "mnist"))
    parser.add_argument("--clicks", type=int, default=10)
    parser.add_argument("--output_dir", type=Path, default=ROOT / "runs" / "benchmarks")
    args = parser.parse_args()
    with sync_playwright() as driver:
        # A headless browser would otherwise emulate a GPU, on the cores that are being timed.
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu-compositing"])
        rows = measure(browser.new_page(), args.pipeline, args.clicks)
    report(rows, args.output_dir, "page")


if __name__ == "__main__":
    main()
