"""The site that `make site` built: its search, its links, its folds, and how it reads on a phone."""

import functools
import html
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import nbformat
import pytest

pytestmark = pytest.mark.browser
ROOT = Path(__file__).parents[2]
SITE = ROOT / "build/site"
LESSONS = sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb"))
PAGES = [
    "index",
    *sorted(f"docs/{path.stem}" for path in ROOT.glob("docs/*.md")),
    *sorted(f"notebooks/{path.stem}" for path in ROOT.glob("notebooks/*.md")),
    *(f"notebooks/{lesson}" for lesson in LESSONS),
]

# Torch's messages. What stands in braces is the user's own, and appears in no lesson.
MESSAGES = [
    ("01_the_graph", "element {2} of tensors does not require grad and does not have a grad_fn"),
    (
        "02_graph_freed",
        "Trying to backward through the graph a second time (or directly access saved tensors after they "
        "have already been freed). Saved intermediate values of the graph are freed when you call "
        ".backward() or autograd.grad(). Specify retain_graph=True if you need to backward through the "
        "graph a second time or if you need to access saved tensors after calling backward.",
    ),
    (
        "03_inplace_version",
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        "{[torch.cuda.HalfTensor [512, 25, 3]]}, which is output 0 of {SoftmaxBackward0}, is at version {7}; "
        "expected version {6} instead. Hint: enable anomaly detection to find the operation that failed to "
        "compute its gradient, with torch.autograd.set_detect_anomaly(True).",
    ),
    (
        "03_inplace_version",
        "a view of a leaf Variable that requires grad is being used in an in-place operation.",
    ),
    (
        "04_how_ddp_syncs",
        "Expected to have finished reduction in the prior iteration before starting a new one. This error "
        "indicates that your module has parameters that were not used in producing loss. You can enable "
        "unused parameter detection by passing the keyword argument `find_unused_parameters=True` to "
        "`torch.nn.parallel.DistributedDataParallel`, and by \nmaking sure all `forward` function outputs "
        "participate in calculating loss. \nIf you already have done the above, then the distributed data "
        "parallel module wasn't able to locate the output tensors in the return value of your module's "
        "`forward` function.\nParameter indices which did not receive grad for rank {3}: {197 198 199}",
    ),
    (
        "05_ready_twice",
        "Expected to mark a variable ready only once. This error is caused by one of the following reasons: "
        "1) Use of a module parameter outside the `forward` function. Please make sure model parameters are "
        "not shared across multiple concurrent forward-backward passes. or try to use _set_static_graph() as "
        "a workaround if this module graph does not change during training loop.2) Reused parameters in "
        "multiple reentrant backward passes.\nParameter at index {191} with name "
        "{bert.encoder.layer.11.output.dense.weight} has been marked as ready twice. This means that "
        "multiple autograd engine  hooks have fired for this particular parameter during this iteration.",
    ),
    ("05_ready_twice", "Encountered gradient which is undefined, but still allreduced by DDP reducer."),
    ("07_dataparallel_attributes", "'DataParallel' object has no attribute '{save_pretrained}'"),
    ("07_dataparallel_attributes", "Caught AttributeError in replica {1} on device {1}."),
    (
        "07_dataparallel_attributes",
        'Error(s) in loading state_dict for {ResNet}:\n\tMissing key(s) in state_dict: "{conv1.weight}". '
        '\n\tUnexpected key(s) in state_dict: "module.{conv1.weight}".',
    ),
    ("08_hangs_and_drift", "Timed out waiting {1800000}ms for {send} operation to complete"),
    (
        "08_hangs_and_drift",
        "{[Rank 3]} Watchdog caught collective operation timeout: {WorkNCCL(SeqNum=90, OpType=ALLREDUCE)}",
    ),
]
TRACEBACK = """[rank3]: Traceback (most recent call last):
[rank3]:   File "/srv/gan/main.py", line 88, in fit
[rank3]:     errG.backward()
[rank3]:   File "/opt/lib/torch/nn/parallel/distributed.py", line 1643, in forward
[rank3]:     inputs, kwargs = self._pre_forward(*inputs, **kwargs)
[rank3]: RuntimeError: """

# What a reader on a phone could not read: pictures shrunk too far, and text beyond reach of any scrolling.
UNREADABLE = """() => {
  for (const fold of document.querySelectorAll("details")) fold.open = true;
  const faults = [];
  const column = document.querySelector(".main > .content"); // in this theme it scrolls, not the window
  if (column.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  for (const picture of document.querySelectorAll('article img[src^="data:image/svg"]')) {
    if (picture.width < 0.75 * picture.naturalWidth) faults.push(`too small: ${picture.alt}`);
  }
  for (const element of document.querySelectorAll("article *")) {
    const hides = getComputedStyle(element).overflowX === "hidden";
    if (hides && element.scrollWidth > element.clientWidth + 2) faults.push(`cut off: ${element.innerText}`);
  }
  return faults;
}"""


@pytest.fixture(scope="module")
def address():
    assert (SITE / "index.html").exists(), "run `make site` first"
    handler = functools.partial(SimpleHTTPRequestHandler, directory=SITE)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def search(page, address, query):
    """The pages found, best first."""
    page.goto(f"{address}/search.html?q={quote(query)}")
    page.get_by_role("heading", name="Search Results").wait_for()
    links = page.locator("ul.search li > a").evaluate_all("(links) => links.map((link) => link.pathname)")
    return [Path(link).stem for link in links]


def pasted(message):
    return message.replace("{", "").replace("}", "")


def windows(message, width):
    """Each stretch of `width` characters, cut anywhere, of which at most a fifth is the user's own."""
    masked = re.sub(r"{(.*?)}", lambda own: "\0" * len(own[1]), message)
    starts = range(len(masked) - width + 1)
    return [pasted(message)[i : i + width] for i in starts if masked[i : i + width].count("\0") <= width / 5]


@pytest.mark.parametrize(
    ("query", "lesson"),
    [
        ("is at version 7; expected version 6 instead", "03_inplace_version"),
        ("Specify retain_graph=True if you need to", "02_graph_freed"),
        ("Parameter indices which did not receive grad for rank 3: 197", "04_how_ddp_syncs"),
        ("ltiple autograd engine hooks have fi", "05_ready_twice"),
        ("Caught StopIteration in replica 0", "07_dataparallel_attributes"),
        ("Missing key(s) in state_dict", "07_dataparallel_attributes"),
        (TRACEBACK + "Timed out waiting 1800000ms", "08_hangs_and_drift"),
    ],
    ids=lambda value: value[:24],
)
def test_a_pasted_error_finds_its_lesson_first(page, address, query, lesson):
    assert search(page, address, query)[0] == lesson


def test_any_stretch_of_a_message_leads_to_its_lesson(page, address):
    expected = {}
    for lesson, message in MESSAGES:
        for query in [TRACEBACK + pasted(message), *windows(message, 40), *windows(message, 90)]:
            expected[query] = f"notebooks/{lesson}"
    page.goto(f"{address}/search.html")
    found = page.evaluate("(queries) => queries.map(lessonFor)", list(expected))
    assert len(expected) > 2000
    assert [(q, lesson) for q, lesson in zip(expected, found, strict=True) if lesson != expected[q]] == []


def test_an_error_that_no_lesson_explains_is_given_no_lesson(page, address):
    errors = [
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 7.79 GiB",
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!",
        "mat1 and mat2 shapes cannot be multiplied (64x10 and 20x5)",
        "Caught KeyError in DataLoader worker process 0.",
        "The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 1",
    ]
    page.goto(f"{address}/search.html")
    queries = errors + [TRACEBACK + error for error in errors]
    assert page.evaluate("(queries) => queries.filter(lessonFor)", queries) == []


@pytest.mark.parametrize(("words", "found"), [("binder", "install"), ("bucket hooks", "04_how_ddp_syncs")])
def test_ordinary_words_find_their_pages(page, address, words, found):
    assert found in search(page, address, words)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_can_be_read_on_a_phone(page, address, name):
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(f"{address}/{name}.html")
    assert page.evaluate(UNREADABLE) == []


def test_answers_are_out_of_sight_until_unfolded(page, address):
    folded = 0
    for lesson in LESSONS:
        cells = nbformat.read(ROOT / f"notebooks/{lesson}.ipynb", as_version=4).cells
        hidden = [cell for cell in cells if "hide-output" in cell.metadata.get("tags", []) and cell.outputs]
        prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
        outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
        shown = "".join(data.get("text/html", "") for data in outputs)
        page.goto(f"{address}/notebooks/{lesson}.html")
        # The first thing under each summary. A fold that Markdown broke apart would have none.
        answers = page.locator("article details > summary + *")
        in_sight = "(answers) => answers.filter((answer) => answer.checkVisibility()).length"
        assert answers.count() == len(hidden) + (prose + shown).count("<summary"), lesson
        assert answers.evaluate_all(in_sight) == 0, lesson
        page.locator("article summary").evaluate_all("(summaries) => summaries.forEach((s) => s.click())")
        assert answers.evaluate_all(in_sight) == answers.count(), lesson
        folded += answers.count()
    assert folded > 0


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
