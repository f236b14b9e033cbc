"""How the ranks' output is merged."""

from gradclinic.ranks import Output
from gradclinic.ranks.transcript import Transcript


def merged(*texts, order=1):
    transcript = Transcript(len(texts))
    for rank, text in list(enumerate(texts))[::order]:
        for character in text:
            transcript.add(Output(rank, "stdout", character))
    return [f"{label} {item.text}" for label, item in transcript.merged()]


def test_shared_lines_appear_once_whichever_rank_spoke_first():
    texts = "start\na\nend\n", "start\nb\nend\n", "start\na\nend\n"
    expected = ["[all ranks]  start", "[ranks 0, 2] a", "[rank 1]     b", "[all ranks]  end"]
    assert merged(*texts) == merged(*texts, order=-1) == expected


def test_repeated_lines_keep_their_count():
    assert merged("x\nx\n", "x\n") == ["[all ranks] x", "[rank 0]    x"]


def test_a_progress_bar_leaves_its_last_state_and_an_unfinished_line_is_kept():
    assert merged("10%\r50%\r100%\r\nlast") == ["[rank 0] 100%", "[rank 0] last"]


def test_a_run_of_ranks_is_a_range():
    assert merged("a", "b", "b", "b") == ["[rank 0]    a", "[ranks 1-3] b"]
