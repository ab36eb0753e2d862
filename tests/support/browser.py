"""A real Chromium, with a file as its microphone, and what a person does with the page."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from support.network import PATIENCE
from support.sound import program

expect.set_options(timeout=1000 * PATIENCE)

_HOLD = """(slices) => {
    const read = Blob.prototype.arrayBuffer;
    const released = new Promise((resolve) => (window.release = resolve));
    Blob.prototype.arrayBuffer = async function () {
        if (slices-- <= 0) await released;
        return read.call(this);
    };
}"""


@contextlib.contextmanager
def chromium(microphone):
    flags = [
        *("--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"),
        f"--use-file-for-fake-audio-capture={microphone}%noloop",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium"), args=flags) as browser,
    ):
        yield browser


@contextlib.contextmanager
def visiting(browser, url, **options):
    """A page that may raise nothing, and fetch from nowhere else."""
    with browser.new_context(**options) as context:
        page, errors, requests = context.new_page(), [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
        assert not errors
        assert all(each.removeprefix("blob:").startswith(url.split("#")[0]) for each in requests)


def choose(page, model, path):
    page.select_option("#model", model)
    page.set_input_files("#file", path)


def run_file(page, model, path, state="Complete"):
    choose(page, model, path)
    expect(page.locator("#name")).to_have_text(path.name)
    expect(page.locator("#state")).to_have_text(state)


def hold_upload(page, slices):
    """Keep a run under way: the page reads so many slices of a file, and waits for `release()`."""
    page.evaluate(_HOLD, slices)


def saved(page, suffix):
    """The name and the bytes of the file that a button saves."""
    with page.expect_download() as download:
        page.click(f"[data-save='{suffix}']")
    return download.value.suggested_filename, download.value.path().read_bytes()
