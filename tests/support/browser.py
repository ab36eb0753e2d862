"""A real Chromium, with a file as its microphone."""

import contextlib

from playwright.sync_api import sync_playwright

from support.network import PATIENCE
from support.sound import program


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
        assert all(each.startswith(url.partition("#")[0]) for each in requests)
