"""The site that `make site` built: its links lead somewhere, and a pasted error finds its lesson."""

import functools
import html
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest

pytestmark = pytest.mark.browser
SITE = Path(__file__).parents[2] / "build/site"

# As people paste them: with shapes, names and devices that appear in no lesson.
PASTED = {
    "01_the_graph": ("RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"),
    "02_graph_freed": (
        'File "/srv/gan/main.py", line 88, in fit errG.backward() RuntimeError: Trying to backward '
        "through the graph a second time (or directly access saved tensors after they have already been "
        "freed)."
    ),
    "03_inplace_version": (
        "RuntimeError: one of the variables needed for gradient computation has been modified by an "
        "inplace operation: [torch.cuda.HalfTensor [512, 25]], which is output 0 of ReluBackward0, is at "
        "version 7; expected version 6 instead. Hint: enable anomaly detection"
    ),
    "04_how_ddp_syncs": (
        "[rank3]: RuntimeError: Expected to have finished reduction in the prior iteration before "
        "starting a new one. This error indicates that your module has parameters that were not used in "
        "producing loss. Parameter indices which did not receive grad for rank 3: 197 198"
    ),
    "05_ready_twice": (
        "Parameter at index 191 with name bert.encoder.layer.11.output.dense.weight has been marked as "
        "ready twice. This means that multiple autograd engine  hooks have fired for this particular "
        "parameter"
    ),
    "07_dataparallel_attributes": (
        "AttributeError: 'DataParallel' object has no attribute 'save_pretrained'"
    ),
    "08_hangs_and_drift": (
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=90, OpType=ALLREDUCE)"
    ),
}


@pytest.fixture(scope="module")
def address():
    assert (SITE / "index.html").exists(), "run `make site` first"
    handler = functools.partial(SimpleHTTPRequestHandler, directory=SITE)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("lesson", PASTED)
def test_a_pasted_error_finds_its_lesson_first(browser, address, lesson):
    with browser.new_page() as page:
        page.goto(f"{address}/search.html?q={quote(PASTED[lesson])}")
        assert lesson in page.locator("ul.search li a").first.get_attribute("href")


def test_every_internal_link_leads_to_a_page_and_an_anchor():
    pages = {page: page.read_text() for page in SITE.rglob("*.html")}
    assert len(pages) > 20
    for page, text in pages.items():
        for link in map(
            urlsplit, map(html.unescape, re.findall(r'<(?:a|img) [^>]*?(?:href|src)="([^"]+)"', text))
        ):
            if not link.scheme:
                target = (page.parent / unquote(link.path)).resolve() if link.path else page
                assert target.exists(), f"{page}: {link.path}"
                assert not link.fragment or f'id="{link.fragment}"' in pages[target], f"{page}: {link}"
